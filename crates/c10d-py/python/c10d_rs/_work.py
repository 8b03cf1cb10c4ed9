"""The handle on a call."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import _futures, _native
from ._compiler import methods_never_compiled, never_compiled
from ._completer import Completers, wait_unless_exiting
from ._tensors import Staging

# Collects our futures while the program asks a wrapper for its own.
_ASKED: ContextVar[list[_futures.Future] | None] = ContextVar("c10d_rs.asked", default=None)


@methods_never_compiled
class Work(dist.Work):
    """A call's handle. With no `native` work, the call has ended already."""

    # The copies that hold results, until those have been delivered.
    staging: Staging | None = None

    def __init__(
        self, native: _native.Work | None, outputs: list[Tensor], completers: Completers
    ) -> None:
        dist.Work.__init__(self)
        self._native = native
        self._outputs = outputs
        self._completers = completers

    def profile(self, end_event: Callable[[], None]) -> None:
        """Has a profiler's event end with the work, or for a transfer when it is seen to have."""
        self._end_event = end_event
        if self._native is None:
            self.has_ended(0)
        elif self._native.is_ordered:
            self._completers.of_works.submit(lambda: wait_unless_exiting(self.has_ended))

    def has_ended(self, seconds: float | None) -> bool:
        has_ended = self._native is None or self._native.wait(seconds)
        # Of several threads, only one gets it.
        if has_ended and (end_event := self.__dict__.pop("_end_event", None)):
            end_event()
        return has_ended

    def wait(self, timeout: timedelta | None = None) -> bool:
        """A `timeout` that passes harms neither the work nor the group. Zero means no timeout."""
        if self._native is not None:
            if not timeout:
                self._native.start_deadline()
            if not self.has_ended(timeout.total_seconds() if timeout else None):
                raise dist.DistBackendError(f"the wait timed out after {timeout}; the work goes on")
            self._native.outcome()
        if self.staging is not None:
            self.staging.deliver()
        return True

    def synchronize(self) -> None:
        self.wait()

    def exception(self) -> Exception | None:
        try:
            if self.has_ended(0):
                self.wait()
        except (RuntimeError, ValueError) as error:
            return error
        return None

    def is_completed(self) -> bool:
        has_ended = self.has_ended(0)
        # Whoever sees it complete may read the tensors, and need not wait.
        if has_ended and self.staging is not None:
            self.exception()
        return has_ended

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def source_rank(self) -> int:
        source = None if self._native is None else self._native.outcome()
        if source is None:
            raise ValueError("only a receive has a source rank")
        return source

    _source_rank = source_rank

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        future = self._start_future()
        if (asked := _ASKED.get()) is not None:
            asked.append(future)
            return future
        # If the innermost Python code did not ask, C++ did, such as DDP's reducer.
        caller = sys._getframe().f_back
        if caller and "get_future" in caller.f_code.co_names + caller.f_code.co_consts:
            return future
        if any(output.dtype is torch.float16 for output in self._outputs):
            # DDP's built-in hook for FP16 takes nothing else.
            return _futures.as_tensor_list(future.for_cpp(), self._outputs)
        return future.for_cpp()

    def _start_future(self) -> _futures.Future:
        completers = self._completers
        if self._native is not None and not self._native.is_ordered:
            self._native.start_deadline()
            future = _futures.Future.of_work(self, None)
            completers.run_apart(future.finish)
            return future
        future = _futures.Future.of_work(self, completers)
        if self._native is None:
            future.finish()
            return future
        completers.of_works.submit(future.finish)
        if _futures.is_in_backward_pass():
            _futures.after_backward_pass(self.wait)
        return future


@functools.cache
def unwrap_futures() -> None:
    """Has a work of PyTorch's that wraps one of ours give our future, and not a bare copy of it.

    Callbacks that were attached to the copy would have no place in the group's order.
    """
    get_bare_future = dist.Work.get_future

    @never_compiled
    def get_future(work: dist.Work) -> Any:
        asked: list[_futures.Future] = []
        outer = _ASKED.set(asked)
        try:
            bare = get_bare_future(work)
        finally:
            _ASKED.reset(outer)
        return asked[0] if asked else bare

    dist.Work.get_future = get_future

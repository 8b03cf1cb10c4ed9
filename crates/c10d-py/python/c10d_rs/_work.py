"""The handle on a call."""

from __future__ import annotations

from datetime import timedelta

import torch
import torch.distributed as dist

from . import _native
from ._futures import FutureCompleter, WorkFuture
from ._tensors import Operands


class Work(dist.Work):
    """A call's handle. With no `native` work, the call has ended already.

    Sends and receives end in any order, so for them `is_ordered` is false.
    """

    def __init__(
        self,
        native: _native.Work | None,
        operands: Operands,
        completer: FutureCompleter,
        is_ordered: bool = True,
    ) -> None:
        super().__init__()
        self._native = native
        self._operands = operands
        self._completer = completer
        self._is_ordered = is_ordered

    def has_ended(self, seconds: float) -> bool:
        return self._native is None or self._native.wait(seconds)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """A `timeout` that passes harms neither the work nor the group. Zero means no timeout."""
        if self._native is not None:
            if timeout and not self._native.wait(timeout.total_seconds()):
                raise dist.DistBackendError(f"the wait timed out after {timeout}; the work goes on")
            self._native.outcome()
        self._operands.deliver()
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
        if has_ended and self._operands.staged:
            self.exception()
        return has_ended

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._operands.outputs

    def source_rank(self) -> int:
        source = None if self._native is None else self._native.outcome()
        if source is None:
            raise ValueError("only a receive has a source rank")
        return source

    _source_rank = source_rank

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        future = WorkFuture(self)
        if self._native is not None and not self._is_ordered:
            self._native.start_deadline()
            self._completer.submit_unordered(future)
            return future
        self._completer.submit(future)
        if torch._C._current_graph_task_id() == -1:
            return future
        # In a backward pass, DDP waits for the future in C++, which has two flaws.
        # That wait sees no signal, so the pass ends with our own wait, before DDP's.
        torch.autograd.Variable._execution_engine.queue_callback(self.wait)
        # And C++ would take an exception set from Python for a value. It does recognise the failure
        # of a callback, so DDP gets the future of one.
        return torch.futures.Future.then(future, torch.futures.Future.value)

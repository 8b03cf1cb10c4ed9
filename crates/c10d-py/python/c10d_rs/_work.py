"""The handle on a call."""

from __future__ import annotations

from datetime import timedelta

import torch
import torch.distributed as dist

from . import _native
from ._futures import Courier, Future
from ._tensors import Outputs


class Work(dist.Work):
    """With no `native` work, the call has ended already. A transfer has no `courier`."""

    def __init__(
        self, native: _native.Work | None, outputs: Outputs, courier: Courier | None
    ) -> None:
        super().__init__()
        self._native, self._outputs, self._courier = native, outputs, courier

    def has_ended(self, seconds: float) -> bool:
        return self._native is None or self._native.wait(seconds)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """A `timeout` that passes harms neither the work nor the group. Zero is none."""
        if self._native is not None:
            if timeout and not self._native.wait(timeout.total_seconds()):
                raise dist.DistBackendError(f"the wait timed out after {timeout}; the work goes on")
            self._native.outcome()
        self._outputs.deliver()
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
        if has_ended and self._outputs.stand_ins:
            self.exception()
        return has_ended

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs.tensors

    def source_rank(self) -> int:
        source = None if self._native is None else self._native.outcome()
        if source is None:
            raise ValueError("only a receive has a source rank")
        return source

    _source_rank = source_rank

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        future = Future(self)
        if self._courier is None:
            # Transfers end in any order.
            with Courier() as courier:
                courier.take(future)
            return future
        self._courier.take(future)
        if torch._C._current_graph_task_id() == -1:
            return future
        # In a backward pass, DDP waits for the future in C++. That sees no signal, and would take
        # an exception set from Python for a value. So the pass ends with our own wait, before
        # DDP's; and a callback's failure is one that C++ knows.
        torch.autograd.Variable._execution_engine.queue_callback(self.wait)
        return future.then(torch.futures.Future.value)

"""Futures whose waits see signals, and whose callbacks' calls have one order on all ranks."""

from __future__ import annotations

import functools
import logging
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.distributed import DistBackendError

from . import _native
from ._compiler import methods_never_compiled
from ._completer import EXITING, Completers, wait_unless_exiting

if TYPE_CHECKING:
    from ._work import Work


def is_in_backward_pass() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def after_backward_pass(callback: Callable[[], object]) -> None:
    """DDP waits for its futures in C++, where no signal is seen. This callback comes first."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


class _Task(NamedTuple):
    """What completes a future."""

    # Waits for up to so many seconds, and tells whether `compute` can run.
    is_due: Callable[[float], bool]
    compute: Callable[[], object]
    place: _native.Place | None = None


@methods_never_compiled
class Future(torch.futures.Future):
    """The future of a work or of a callback.

    The callbacks of a collective's future take their places in the group's order. A transfer may
    end at any time, so its callbacks have none, and it has no `completers`.
    """

    def __init__(self, task: _Task, completers: Completers | None) -> None:
        super().__init__()
        # Whoever takes it out completes the future.
        self._tasks = [task]
        self._completers = completers
        self._is_computed = threading.Event()
        self._has_callback = False

    @classmethod
    def of_work(cls, work: Work, completers: Completers | None) -> Future:
        return cls(_Task(work.has_ended, work.result), completers)

    def _attempt(self, seconds: float, runs_callbacks: bool = True) -> bool:
        """Completes the future unless another thread does. False means that it is too early."""
        for task in self._tasks[:]:
            if task.place is None or runs_callbacks:
                if not task.is_due(seconds):
                    return False
                self._complete()
        return True

    def _drive(self, seconds: float, runs_callbacks: bool = True) -> bool:
        """Like `_attempt`, but it also waits for that other thread."""
        if not (self._attempt(seconds, runs_callbacks) and self._is_computed.wait(seconds)):
            return False
        # `wait` would raise the error, and add this frame to its traceback.
        while not self.done():
            time.sleep(0)
        return True

    def _complete(self) -> None:
        try:
            task = self._tasks.pop()
        except IndexError:
            return
        with task.place or nullcontext():
            try:
                try:
                    value = task.compute()
                finally:
                    self._is_computed.set()
            except Exception as error:
                self.set_exception(error)
            except BaseException as error:
                self.set_exception(RuntimeError(f"it was interrupted by {error!r}"))
                if threading.current_thread() is threading.main_thread():
                    raise
            else:
                self.set_result(value)

    def finish(self) -> None:
        """For a completer, which gives up if the interpreter is exiting."""
        if not wait_unless_exiting(self._attempt):
            for task in self._tasks[:]:
                if task.place is not None:
                    task.place.give_up()

    def wait(self) -> Any:
        # A thread that waits does a busy completer's work. But a callback would inherit its modes,
        # so it runs one only if it may be holding up the completer, or that has ended.
        runs_callbacks = _native.is_in_callback() or EXITING.is_set()
        drive = functools.partial(self._drive, runs_callbacks=runs_callbacks)
        if not wait_unless_exiting(drive):
            raise DistBackendError("the interpreter is exiting")
        return super().wait()

    def then(self, callback: Callable[[Future], object]) -> Future:
        self._has_callback = True
        completers = self._completers
        compute = functools.partial(callback, self)
        if completers is not None and _native.is_in_callback():
            # Whether this future happens to be done yet must not decide where the calls run.
            wait_unless_exiting(self._drive)
        if completers is None or self.done():
            future = Future(_Task(self._drive, compute), completers)
            # If it runs now, its calls stand just where its place would have.
            super().add_done_callback(lambda _: future.finish())
        else:
            with completers.attaching:
                place = completers.group.reserve(completers.of_callbacks.relieve)

                def is_due(seconds: float) -> bool:
                    return self._drive(seconds) and (place is None or place.wait(seconds))

                future = Future(_Task(is_due, compute, place), completers)
                completers.of_callbacks.submit(future.finish)
        if completers is not None and is_in_backward_pass():
            after_backward_pass(future._wait_if_last)
        return future

    def _wait_if_last(self) -> None:
        """An error is for the next callback to handle, if there is one."""
        if not self._has_callback:
            self.wait()

    def add_done_callback(self, callback: Callable[[Future], object]) -> None:
        def run(future: Future) -> None:
            try:
                callback(future)
            except Exception:
                logging.getLogger("c10d_rs").exception("a future's callback failed")

        self.then(run)

    def for_cpp(self) -> torch.futures.Future:
        """C++ would take an exception that was set from Python for a value. It does recognise the
        failure of a callback, so it gets the future of one."""
        return torch._C.Future.then(self, torch._C.Future.value)


_SCRIPT = """
def deliver(future: Future[Any], tensors: List[Tensor]):
    wait(future)
    return tensors

def typed(future: Future[Any], tensors: List[Tensor]):
    return fork(deliver, future, tensors)
"""


@functools.cache
def _script() -> Any:
    unit = torch._C.CompilationUnit()
    unit.define(_SCRIPT, {"fork": torch.jit._fork, "wait": torch.jit._wait}.get)
    return unit


def as_tensor_list(future: torch.futures.Future, tensors: list[torch.Tensor]) -> Any:
    """A future that holds a C++ list of `tensors`. Any that Python makes holds a Python object."""
    # TorchScript is on its way out, and only one hook needs this.
    return _script().typed(future, tensors) if hasattr(torch.jit, "_fork") else future

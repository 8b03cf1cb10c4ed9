"""Futures, and the threads that complete them.

Completing one takes the GIL and runs the user's callbacks, so it is left to a thread of Python's.
"""

from __future__ import annotations

import atexit
import queue
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch.distributed import DistBackendError

if TYPE_CHECKING:
    from . import _native
    from ._work import Work

# In seconds: how often a wait checks whether the interpreter is exiting.
_POLL_INTERVAL = 0.1
# In seconds: how long a completer's thread gets to finish at exit, before its group is aborted.
_JOIN_TIMEOUT = 5
_EXITING = threading.Event()
_COMPLETERS: weakref.WeakSet[FutureCompleter] = weakref.WeakSet()


def _wait_unless_exiting(wait: Callable[[float], bool]) -> bool:
    """Repeats `wait` until it is true, but a daemon thread gives up when the interpreter exits."""
    while not wait(_POLL_INTERVAL):
        if _EXITING.is_set() and threading.current_thread().daemon:
            return False
    return True


class Future(torch.futures.Future):
    """Unlike PyTorch's future, this one's wait sees signals, and does a busy completer's work."""

    def drive(self) -> bool:
        """Waits for the result, and completes the future unless another thread is doing so.

        Returns false if it gave up because the interpreter is exiting.
        """
        raise NotImplementedError

    def wait(self) -> object:
        if not self.drive():
            raise DistBackendError("the interpreter is exiting")
        return super().wait()

    def then(self, callback: Callable[[Future], object]) -> Future:
        return CallbackFuture(self, callback)

    def complete(self, compute: Callable[[], object]) -> None:
        try:
            value = compute()
        except Exception as error:
            self.set_exception(error)
        except BaseException as error:
            self.set_exception(RuntimeError(f"it was interrupted by {error!r}"))
            raise
        else:
            self.set_result(value)


class WorkFuture(Future):
    """The future of a work."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work = work
        self._claim = threading.Lock()

    def drive(self) -> bool:
        has_ended = _wait_unless_exiting(self._work.has_ended)
        if has_ended and self._claim.acquire(blocking=False):
            self.complete(self._work.result)
        return has_ended


class CallbackFuture(Future):
    """The future of a callback."""

    def __init__(self, parent: Future, callback: Callable[[Future], object]) -> None:
        super().__init__()
        self._parent = parent
        self._has_run = threading.Event()

        def run() -> object:
            try:
                return callback(parent)
            finally:
                self._has_run.set()

        parent.add_done_callback(lambda _: self.complete(run))

    def drive(self) -> bool:
        return self._parent.drive() and _wait_unless_exiting(self._has_run.wait)


class FutureCompleter:
    """Completes futures in the order of submission. Its thread starts with the first future."""

    def __init__(self, group: _native.Group) -> None:
        self._group = group
        self._futures: queue.SimpleQueue[Future | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="c10d_rs-futures", daemon=True)
        self._unstarted = threading.Lock()
        self._is_closed = False

    def submit(self, future: Future) -> None:
        # A callback may wait for a future of its own making.
        if self._is_closed or threading.current_thread() is self._thread:
            future.drive()
            return
        self._futures.put(future)
        if self._unstarted.acquire(blocking=False):
            _COMPLETERS.add(self)
            self._thread.start()

    def submit_unordered(self, future: Future) -> None:
        """Completes `future` on a thread of its own, so that it holds up no other."""
        completer = FutureCompleter(self._group)
        completer.submit(future)
        completer.close()

    def _run(self) -> None:
        while (future := self._futures.get()) is not None:
            future.drive()
            del future

    def close(self) -> None:
        self._is_closed = True
        self._futures.put(None)

    def join(self) -> None:
        self.close()
        if self._thread.is_alive():
            self._thread.join(_JOIN_TIMEOUT)
        if self._thread.is_alive():
            # A callback may be in a blocking call.
            self._group.abort("the interpreter exited")
            self._thread.join()


@atexit.register
def _stop_completers() -> None:
    """A thread that is inside PyTorch when the interpreter ends would abort the process."""
    _EXITING.set()
    for completer in list(_COMPLETERS):
        completer.join()

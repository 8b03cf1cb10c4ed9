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

_NAP = 0.1
_LINGER = 5
_EXITING = threading.Event()
_COMPLETERS: weakref.WeakSet[FutureCompleter] = weakref.WeakSet()


def _persist(wait: Callable[[float], bool]) -> bool:
    """Repeats `wait` until it is true, but a completer gives up when the interpreter exits."""
    while not wait(_NAP):
        if _EXITING.is_set() and threading.current_thread().daemon:
            return False
    return True


class Future(torch.futures.Future):
    """Unlike PyTorch's own, its wait sees signals, and does the work of a completer that is busy."""

    def settle(self) -> bool:
        """Tells whether the future is complete, or some thread is completing it."""
        raise NotImplementedError

    def wait(self) -> object:
        if not self.settle():
            raise DistBackendError("the interpreter is exiting")
        return super().wait()

    def then(self, callback: Callable[[Future], object]) -> Future:
        return Sequel(self, callback)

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


class Outcome(Future):
    """The future of a work."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work, self._claim = work, threading.Lock()

    def settle(self) -> bool:
        has_ended = _persist(self._work.has_ended)
        if has_ended and self._claim.acquire(blocking=False):
            self.complete(self._work.result)
        return has_ended


class Sequel(Future):
    """The future of a callback."""

    def __init__(self, parent: Future, callback: Callable[[Future], object]) -> None:
        super().__init__()
        self._parent, self._has_run = parent, threading.Event()

        def run() -> object:
            try:
                return callback(parent)
            finally:
                self._has_run.set()

        parent.add_done_callback(lambda _: self.complete(run))

    def settle(self) -> bool:
        return self._parent.settle() and _persist(self._has_run.wait)


class FutureCompleter:
    """Completes futures in the order that it takes them. Its thread starts with the first."""

    def __init__(self, group: _native.Group) -> None:
        self._group = group
        self._futures: queue.SimpleQueue[Future | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="c10d_rs-futures", daemon=True)
        self._unstarted = threading.Lock()
        self._is_closed = False

    def take(self, future: Future) -> None:
        # A callback may wait for a future of its own making.
        if self._is_closed or threading.current_thread() is self._thread:
            future.settle()
            return
        self._futures.put(future)
        if self._unstarted.acquire(blocking=False):
            _COMPLETERS.add(self)
            self._thread.start()

    def take_apart(self, future: Future) -> None:
        """For a future that must hold up no other."""
        completer = FutureCompleter(self._group)
        completer.take(future)
        completer.close()

    def _run(self) -> None:
        while (future := self._futures.get()) is not None:
            future.settle()
            del future

    def close(self) -> None:
        self._is_closed = True
        self._futures.put(None)

    def join(self) -> None:
        self.close()
        if self._thread.is_alive():
            self._thread.join(_LINGER)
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

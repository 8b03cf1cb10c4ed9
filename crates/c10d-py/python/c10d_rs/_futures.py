"""Futures, and the threads that complete them.

Completing one takes the GIL and runs the user's callbacks, so it is left to a thread of Python's.
"""

from __future__ import annotations

import atexit
import queue
import threading
import weakref
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from ._work import Work

_NAP = 0.1
_EXITING = threading.Event()
_COURIERS: weakref.WeakSet[Courier] = weakref.WeakSet()


class Future(torch.futures.Future):
    def __init__(self, work: Work) -> None:
        super().__init__()
        self.work = work
        self._claim = threading.Lock()

    def settle(self) -> None:
        """Waits for the work, and completes the future unless another thread does."""
        while not self.work.has_ended(_NAP):
            if _EXITING.is_set() and threading.current_thread().daemon:
                return
        error = self.work.exception()
        if self._claim.acquire(blocking=False):
            if error is None:
                self.set_result(self.work.result())
            else:
                self.set_exception(error)

    def wait(self) -> object:
        # PyTorch's own wait sees no signal.
        self.settle()
        return super().wait()


class Courier:
    """Completes futures in the order that it takes them. Its thread starts with the first."""

    def __init__(self) -> None:
        self._futures: queue.SimpleQueue[Future | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="c10d_rs-futures", daemon=True)
        self._unstarted = threading.Lock()
        self._is_closed = False

    def __enter__(self) -> Courier:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def take(self, future: Future) -> None:
        # A callback may wait for a future of its own making.
        if self._is_closed or threading.current_thread() is self._thread:
            future.settle()
            return
        self._futures.put(future)
        if self._unstarted.acquire(blocking=False):
            _COURIERS.add(self)
            self._thread.start()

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
            self._thread.join()


@atexit.register
def _stop_couriers() -> None:
    """A thread that is inside PyTorch when the interpreter ends would abort the process."""
    _EXITING.set()
    for courier in list(_COURIERS):
        courier.join()

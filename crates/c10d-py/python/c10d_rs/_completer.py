"""The threads that complete futures.

Completing one takes the GIL and runs the user's callbacks, so it is left to a thread of Python's.
"""

from __future__ import annotations

import atexit
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import _native

# In seconds: how often a wait checks whether the interpreter is exiting.
_POLL_INTERVAL = 0.1
# In seconds: how long the completers get to finish at exit, before their groups are aborted.
_JOIN_TIMEOUT = 5
EXITING = threading.Event()
_COMPLETERS: weakref.WeakSet[Completer] = weakref.WeakSet()


def wait_unless_exiting(wait: Callable[[float], bool]) -> bool:
    """Repeats `wait` until it is true, but a daemon thread gives up when the interpreter exits."""
    while not wait(_POLL_INTERVAL):
        if EXITING.is_set() and threading.current_thread().daemon:
            return False
    return True


class Completer:
    """Runs tasks, which may run twice, in the order of submission. The first starts its thread."""

    def __init__(self, group: _native.Group) -> None:
        self._group = group
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        # Only the last takes new tasks.
        self._threads: list[threading.Thread] = []
        self._starting = threading.RLock()
        self._is_closed = False

    def submit(self, task: Callable[[], object]) -> None:
        # A callback may wait for a future of its own making.
        if self._is_closed or threading.current_thread() in self._threads:
            task()
            return
        self._tasks.put(task)
        with self._starting:
            if not self._threads:
                _COMPLETERS.add(self)
                self._start_thread()
        # If it has been closed meanwhile, the thread may end first.
        if self._is_closed:
            task()

    def relieve(self) -> None:
        """Has a new thread take the later tasks, since the present one may be waiting for them."""
        if not EXITING.is_set():
            self._start_thread()

    def _start_thread(self) -> None:
        thread = threading.Thread(target=self._run, name="c10d_rs-futures", daemon=True)
        with self._starting:
            self._threads = [*(it for it in self._threads if it.is_alive()), thread]
            thread.start()

    def _run(self) -> None:
        while threading.current_thread() is self._threads[-1]:
            if (task := self._tasks.get()) is None:
                # A thread that relieves this one needs the word too.
                self._tasks.put(None)
                return
            task()
            del task

    def close(self) -> None:
        self._is_closed = True
        self._tasks.put(None)

    def join(self, until: float) -> None:
        self.close()
        with self._starting:
            threads = self._threads
        for thread in threads:
            thread.join(until - time.monotonic())
            if thread.is_alive():
                # A callback may be in a blocking call.
                self._group.abort("the interpreter exited")
                thread.join()


class Completers:
    """The threads of one group.

    Later work waits for a callback that has a place in the group's order. So those callbacks have a
    thread of their own, where nothing that waits for later work can be ahead of them.
    """

    def __init__(self, group: _native.Group) -> None:
        self.group = group
        self.of_works = Completer(group)
        self.of_callbacks = Completer(group)
        # Held to take a place and to submit its callback, so that both happen in one order.
        self.attaching = threading.RLock()

    def run_apart(self, task: Callable[[], object]) -> None:
        """Runs `task` on a thread of its own, so that it holds up no other."""
        completer = Completer(self.group)
        completer.submit(task)
        completer.close()

    def close(self) -> None:
        self.of_works.close()
        self.of_callbacks.close()


@atexit.register
def stop_completers() -> None:
    """A thread that is inside PyTorch when the interpreter ends would abort the process."""
    EXITING.set()
    until = time.monotonic() + _JOIN_TIMEOUT
    for completer in list(_COMPLETERS):
        completer.join(until)

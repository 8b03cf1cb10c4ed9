"""Leaving the job in good order from a `multiprocessing.Process`.

A forked one ends with `os._exit`, which runs no exit handler, so its peers would take it for dead.
"""

import functools
import multiprocessing
import multiprocessing.util
import os
import threading

from . import _native
from ._completer import stop_completers


def prepare() -> None:
    if multiprocessing.parent_process() is not None:
        _prepare_process(os.getpid())


@functools.cache
def _prepare_process(_pid: int) -> None:
    multiprocessing.util.Finalize(None, _on_return, exitpriority=0)


def _on_return() -> None:
    # Some versions of Python come here before they wait for the threads, which may use a group.
    if threading.main_thread().is_alive():
        threading.Thread(target=_leave, name="c10d_rs-exit").start()
    else:
        _leave()


def _leave() -> None:
    current = threading.current_thread()
    while others := [
        it for it in threading.enumerate() if it is not current and it.is_alive() and not it.daemon
    ]:
        others[0].join()
    stop_completers()
    _native.finish_for_exit()

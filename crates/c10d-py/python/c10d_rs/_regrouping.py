"""PyTorch's two ways to go on with other ranks: `shrink_group`, and reconfiguring a group.

In both the program says who the members are, so neither needs the agreement of `shrink`.
"""

from __future__ import annotations

import functools
import secrets
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from . import _native
from ._backend import NAME, Backend
from ._compiler import methods_never_compiled
from ._completer import Completers
from ._group import ProcessGroup
from ._work import Work

# Connects a rank of a group of some size through a store.
Connect = Callable[[dist.Store, int, int, timedelta], _native.Group]


def intercept_shrunk_groups() -> None:
    """PyTorch would wrap the backend in a group of its own class, on a clone of the store.

    That would lose the direct path, and the store may have died with a rank.
    """
    make = getattr(distributed_c10d, "_create_shrunk_process_group", None)
    if make is None:
        return

    @functools.wraps(make)
    def make_ours(backend: Any, ranks: list[int], metadata: Any, is_default: bool) -> Any:
        if not isinstance(backend, Backend):
            return make(backend, ranks, metadata, is_default)
        name = metadata["new_group_name"]
        group = ProcessGroup(backend, dist.PrefixStore(f"{name}/", metadata["store"]), ["cpu"])
        group.setGroupName(name)
        group.setGroupDesc(
            "default:shrunken" if is_default else f"{metadata['original_group_name']}:shrunk"
        )
        return group

    distributed_c10d._create_shrunk_process_group = make_ours


@methods_never_compiled
class ReconfigurableBackend(Backend):
    """It connects to nobody until it is reconfigured, or is used as it was made."""

    def __init__(
        self, connect: Connect, store: dist.Store, rank: int, size: int, timeout: timedelta
    ) -> None:
        super().__init__(None, rank, size, timeout)
        self._connect, self._store = connect, store
        self._token = secrets.token_hex(8)

    def __getattr__(self, name: str) -> Any:
        if name not in ("native", "completers"):
            raise AttributeError(name)
        self._attach(self._connect(self._store, self._rank, self._size, self._options._timeout))
        return vars(self)[name]

    def _is_connected(self) -> bool:
        return "native" in vars(self)

    def handle(self) -> str:
        return f"{NAME}:{self._rank}:{self._token}"

    def reconfigure(self, options: Any) -> Work:
        peers = [_parse(handle) for handle in options.handles]
        if isinstance(options.handles, set):
            peers.sort()
        tokens = [token for _, token in peers]
        if self._token not in tokens or len(set(tokens)) < len(tokens):
            raise ValueError(
                "reconfigure: the handles must include this rank's, and each only once"
            )
        rank, size = tokens.index(self._token), len(tokens)
        store = dist.PrefixStore(f"reconfigure/{options.uuid}/", self._store)
        native = self._connect(store, rank, size, options.timeout or self._options._timeout)
        native.set_timeout(self._options._timeout)
        # Only now, when no peer is in the midst of a blocking call on the old group any more.
        if self._is_connected():
            self._retire(self.native, self.completers)
        self._attach(native)
        self._rank, self._size, self.undelivered = rank, size, None
        return Work(None, [], self.completers)

    @staticmethod
    def _retire(native: _native.Group, completers: Completers) -> None:
        native.abort("the group has been reconfigured")
        try:
            native.close()
        except dist.DistBackendError:
            pass  # It is the abort above, or what the program is recovering from.
        finally:
            completers.close()

    def set_timeout(self, timeout: timedelta) -> None:
        self._options._timeout = timeout
        if self._is_connected():
            super().set_timeout(timeout)

    _set_default_timeout = set_timeout

    def abort(self) -> None:
        if self._is_connected():
            super().abort()

    def shutdown(self) -> None:
        if self._is_connected():
            super().shutdown()


def _parse(handle: str) -> tuple[int, str]:
    """A peer's last rank, which orders a set of handles, and what tells it from all others."""
    match handle.split(":"):
        case [name, rank, token] if name == NAME and rank.isdigit():
            return int(rank), token
    raise ValueError(f"reconfigure: {handle!r} is not a handle of the {NAME} backend")


@methods_never_compiled
class ReconfigurableGroup(ProcessGroup):
    _backend: ReconfigurableBackend
    supports_reconfigure = True

    def get_reconfigure_handle(self) -> str:
        return self._backend.handle()

    def reconfigure(self, opts: Any) -> Work:
        return self._backend.reconfigure(opts)

    # C++ would ask its half of the backend, whose rank and size Python cannot change.

    def getRank(self) -> int:
        return self._backend.rank()

    def getSize(self) -> int:
        return self._backend.size()

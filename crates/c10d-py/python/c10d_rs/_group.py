"""The process group, which takes each call past PyTorch's dispatcher or through it.

The dispatcher costs more than a small collective does. But modes, tracers, subclasses, the profiler
and debugging checks all live there. So only a call that none of them would see goes past it. Ranks
choose for themselves, and both paths make the same native calls.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import DispatchKey, DispatchKeySet

from . import _kernels
from ._backend import DISPATCH, IS_SUBCLASS, NAME, Backend, Dispatch
from ._compiler import methods_never_compiled, never_compiled
from ._methods import METHODS, Method
from ._tensors import leaves
from ._work import Work, unwrap_futures

# At these keys PyTorch swaps a lazy view for a copy, and so would lose a collective's result.
_LAZY_VIEWS = DispatchKeySet(DispatchKey.Conjugate) | DispatchKeySet(DispatchKey.Negative)


@methods_never_compiled
class ProcessGroup(dist.ProcessGroup):
    def __init__(self, backend: Backend, store: dist.Store, devices: list[str]) -> None:
        super().__init__(backend.rank(), backend.size())
        self._backend = backend
        self._store = store
        self._devices = devices
        self._name = self._description = ""
        backend.compares_shapes = dist.get_debug_level() == dist.DebugLevel.DETAIL
        checks_values = os.environ.get("TORCH_DIST_NAN_CHECK") == "1"
        self._needs_dispatcher = backend.compares_shapes or checks_values
        if IS_SUBCLASS:
            self._set_default_backend(self.BackendType.CUSTOM)
            for device in devices:
                self._register_backend(torch.device(device), self.BackendType.CUSTOM, backend)
        _kernels.install()

    def register_pre_hook(self, *given: Any, **named: Any) -> None:
        self._needs_dispatcher = True
        super().register_pre_hook(*given, **named)

    def register_post_hook(self, *given: Any, **named: Any) -> None:
        self._needs_dispatcher = True
        super().register_post_hook(*given, **named)

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Sequence[torch.device] | None = None,
    ) -> ProcessGroup | None:
        backend = self._backend.subgroup(ranks, timeout or dist.default_pg_timeout)
        if backend is None:
            return None
        store = dist.PrefixStore(f"{group_name}/", self._store)
        devices = [it.type for it in device_types] if device_types else self._devices
        group = ProcessGroup(backend, store, devices)
        group._name = group_name or ""
        group._description = group_desc or ""
        return group

    # PyTorch's class leaves all the following to C++ backends, of which this group may have none.

    def set_timeout(self, timeout: timedelta) -> None:
        self._backend.set_timeout(timeout)

    def abort(self) -> None:
        self._backend.abort()

    def shutdown(self) -> None:
        self._backend.shutdown()

    def getBackendName(self) -> str:
        """Never "gloo", for which DDP would cast the backend to Gloo's class."""
        return NAME

    def _get_backend_name(self) -> str:
        """Where PyTorch's Python code asks this, it takes any other answer for a GPU backend."""
        return "gloo"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> dist.Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        """Empty during set-up, which keeps PyTorch's flight recorder off. It would miss calls."""
        is_set_up = self in dist.distributed_c10d._world.pg_map
        return [torch.device(device) for device in self._devices if is_set_up]

    def _get_backend(self, device: torch.device) -> Backend:
        if device.type not in self._devices:
            raise NotImplementedError(f"the c10d_rs backend takes only CPU tensors, not {device}")
        return self._backend

    get_backend = _get_backend

    def _get_sequence_number_for_group(self) -> int:
        return self._backend._get_sequence_number_for_group()

    def _set_sequence_number_for_group(self) -> None:
        self._backend._set_sequence_number_for_group()


@contextmanager
def _dispatching(given: tuple[Any, ...]) -> Iterator[list[Work]]:
    """Collects the works that the backend makes meanwhile."""
    with torch._C.DisableTorchFunction():
        has_lazy_view = any(it.is_conj() or it.is_neg() for it in leaves(given))
    works: list[Work] = []
    outer = DISPATCH.set(Dispatch(given, works))
    try:
        with torch._C._ExcludeDispatchKeyGuard(_LAZY_VIEWS) if has_lazy_view else nullcontext():
            yield works
    finally:
        DISPATCH.reset(outer)


def _unwrap(returned: Any, made: list[Work]) -> Any:
    """Our own work in place of C++'s wrapper around it, unless a mode has returned another."""
    is_registered = torch._C._distributed_c10d._allow_inflight_collective_as_graph_input()
    if len(made) == 1 and type(returned) is dist.Work and not is_registered:
        return made[0]
    if made:
        unwrap_futures()
    return returned


def _group_method(method: Method, name: str) -> Callable[..., Any]:
    dispatch = getattr(dist.ProcessGroup, name)
    native_name = method.name

    def call(self: ProcessGroup, *given: Any, opts: Any = None, **named: Any) -> Any:
        backend = self._backend
        if not (named or self._needs_dispatcher or backend.undelivered):
            started = backend.native.start_unobserved(native_name, given, opts)
            if started is not None:
                return Work(*started, backend.completers)
        if opts is not None:
            named["opts"] = opts
        with _dispatching((*given, *named.values())) as made:
            return _unwrap(dispatch(self, *given, **named), made)

    # pybind11 knows a call of the base class by the caller's name. It sends any other back here.
    call.__code__ = call.__code__.replace(co_name=name)
    return never_compiled(call)


for _method in METHODS:
    # Where PyTorch has both names, the old one leads to the new.
    for _name in (_method.name, _method.old_name):
        if _name is not None and hasattr(dist.ProcessGroup, _name):
            setattr(ProcessGroup, _name, _group_method(_method, _name))
            break

"""How PyTorch comes to make a group of ours: by our name, or by Gloo's."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from . import _exit, _gloo_only, _native
from ._backend import IS_SUBCLASS, NAME, Backend
from ._group import ProcessGroup
from ._regrouping import ReconfigurableBackend, ReconfigurableGroup, intercept_shrunk_groups
from ._work import unwrap_futures

# The name under which we are made in Gloo's place. The program goes on seeing "gloo".
_STAND_IN = "c10d_rs_for_gloo"
_REPLACING = threading.Event()


@functools.cache
def register() -> None:
    """Also the entry point through which newer versions of PyTorch find the backend."""
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])
    _intercept_new_groups()
    intercept_shrunk_groups()
    if not IS_SUBCLASS:
        _gloo_only.extend()


@functools.cache
def replace_gloo() -> None:
    """From now on, every new group that would have run on Gloo runs on this backend.

    All ranks must call it, before they make such a group. `C10D_REPLACE_GLOO=1` does the same.
    """
    devices = list(dist.Backend.backend_capability["gloo"])
    dist.Backend.register_backend(_STAND_IN, _create, extended_api=True, devices=devices)
    # A group can have only one backend of each type, and its other half may be a custom one too.
    dist.Backend.backend_type_map[_STAND_IN] = dist.ProcessGroup.BackendType.GLOO
    if dist.is_gloo_available():
        _report_real_gloo()
    _REPLACING.set()


@functools.cache
def _say_once(text: str) -> None:
    sys.stderr.write(f"c10d_rs: {text}\n")


def _report_real_gloo() -> None:
    make = dist.ProcessGroupGloo.__init__

    def make_and_report(self: Any, *given: Any, **named: Any) -> None:
        make(self, *given, **named)
        if self.rank() == 0:
            caller = sys._getframe(1)
            maker = f"{caller.f_globals.get('__name__')}.{caller.f_code.co_name}"
            _say_once(f"real Gloo runs in a group that {maker} has made")

    dist.ProcessGroupGloo.__init__ = make_and_report


def _choose(asked: str, rank: int) -> str:
    """The backend string that PyTorch gets in place of the one that the program has given."""
    if not _REPLACING.is_set() and (IS_SUBCLASS or NAME not in asked.lower()):
        return asked
    halves = distributed_c10d.BackendConfig(asked).get_device_backend_map()
    renamed = {"gloo": _STAND_IN} if _REPLACING.is_set() and halves.get("cpu") == "gloo" else {}
    chosen = {device: renamed.get(name, name) for device, name in halves.items()}
    ours = [device for device, name in chosen.items() if name in (NAME, _STAND_IN)]
    if not IS_SUBCLASS and 0 < len(ours) < len(chosen):
        chosen |= dict.fromkeys(ours, "gloo")
        if rank == 0:
            _say_once(f'real Gloo serves the CPU in "{asked}"; a mixed group needs PyTorch 2.14')
    elif rank == 0 and _STAND_IN in chosen.values():
        _say_once("this backend takes Gloo's place")
    if chosen == halves:
        return asked
    return ",".join(f"{device}:{name}" for device, name in chosen.items())


def _intercept_new_groups() -> None:
    """Wraps the function through which `init_process_group` and `new_group` make their groups."""
    make = distributed_c10d._new_process_group_helper
    signature = inspect.signature(make)

    @functools.wraps(make)
    def make_chosen(*given: Any, **named: Any) -> Any:
        call = signature.bind(*given, **named)
        asked = call.arguments["backend"]
        rank = dist.get_rank() if dist.is_initialized() else call.arguments["group_rank"]
        chosen = _choose(asked, rank)
        if chosen is asked:
            return make(*given, **named)
        call.arguments["backend"] = chosen
        group, store = make(*call.args, **call.kwargs)
        world = distributed_c10d._world
        if world.pg_map.get(group) == (chosen, store) and _STAND_IN in chosen:
            world.pg_map[group] = (asked, store)
            world.pg_backend_config[group] = str(distributed_c10d.BackendConfig(asked))
        return group, store

    distributed_c10d._new_process_group_helper = make_chosen


def _default_backend() -> Backend | None:
    """The default group's backend for the CPU, if that is ours."""
    world, cpu = dist.group.WORLD, torch.device("cpu")
    if world is None or cpu not in world._device_types:
        return None
    backend = world._get_backend(cpu)
    backend = getattr(backend, "wrapped_pg", backend)
    return backend if isinstance(backend, Backend) else None


def _meet(store: dist.Store, rank: int, size: int, timeout: timedelta) -> _native.Group:
    base = store._underlying_non_prefix_store
    server = (base.host, base.port) if isinstance(base, dist.TCPStore) else None
    return _native.Group(store, server, rank, size, timeout)


def _connect(settings: Any) -> Backend:
    ranks, timeout = settings.global_ranks_in_group, settings.timeout
    rank, size = settings.group_rank, settings.group_size
    if ranks and (default := _default_backend()) is not None:
        return Backend(default.native.subgroup(ranks, timeout), rank, size, timeout)
    return Backend(_meet(settings.store, rank, size, timeout), rank, size, timeout)


def _create(settings: Any, _: object) -> ProcessGroup | Backend:
    """Gives a whole group, unless PyTorch is to put us beside another device's backend."""
    # PyTorch does not pass on which other backends the group has.
    config = sys._getframe(1).f_locals.get("backend_config")
    halves = {"cpu": NAME} if config is None else config.get_device_backend_map()
    is_mixed = IS_SUBCLASS and not {NAME, _STAND_IN}.issuperset(halves.values())
    _exit.prepare()
    # PyTorch reconfigures no mixed group.
    if getattr(settings, "enable_reconfigure", False) and not is_mixed:
        place = settings.group_rank, settings.group_size
        unconnected = ReconfigurableBackend(_meet, settings.store, *place, settings.timeout)
        return ReconfigurableGroup(unconnected, settings.store, list(halves))
    backend = _connect(settings)
    if is_mixed:
        unwrap_futures()
        return backend
    return ProcessGroup(backend, settings.store, list(halves))

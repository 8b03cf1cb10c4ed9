"""The functions that serve no CPU backend but Gloo before PyTorch 2.14."""

from __future__ import annotations

import functools
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from ._group import ProcessGroup


def extend() -> None:
    """Has them serve our groups too."""
    their_barrier = distributed_c10d.monitored_barrier
    their_set_timeout = distributed_c10d._set_pg_timeout

    @functools.wraps(their_barrier)
    def monitored_barrier(
        group: Any = None, timeout: timedelta | float | None = None, wait_all_ranks: bool = False
    ) -> Any:
        chosen = dist.group.WORLD if group is None else group
        if not isinstance(chosen, ProcessGroup):
            return their_barrier(group, timeout, wait_all_ranks)
        if isinstance(timeout, float):
            timeout = timedelta(seconds=timeout)
        limit = dist.default_pg_timeout if timeout is None else timeout
        return chosen.monitored_barrier(limit, wait_all_ranks)

    @functools.wraps(their_set_timeout)
    def set_timeout(timeout: timedelta, group: Any = None) -> None:
        chosen = dist.group.WORLD if group is None else group
        if isinstance(chosen, ProcessGroup):
            chosen.set_timeout(timeout)
        else:
            their_set_timeout(timeout, group)

    dist.monitored_barrier = distributed_c10d.monitored_barrier = monitored_barrier
    distributed_c10d._set_pg_timeout = set_timeout

"""The checks that PyTorch's debugging variables ask for."""

from __future__ import annotations

import os
from typing import Any

import torch
import torch.distributed as dist

from ._backend import Backend, blocking
from ._methods import Method
from ._tensors import as_if_unobserved, leaves

# The most dimensions that are compared.
_DIMENSIONS = 32
# For each call, which argument must have one shape on all ranks, if that is not left to a list.
_COMPARED = {
    "allreduce": 0,
    "broadcast": 0,
    "reduce": 0,
    "allgather": 1,
    "all_gather_single": 1,
    "gather": 1,
    "scatter": 0,
    "reduce_scatter": 0,
    "reduce_scatter_single": 0,
}


def compares_shapes() -> bool:
    return bool(dist.get_debug_level() == dist.DebugLevel.DETAIL)


def checks_calls() -> bool:
    """Whether every call of a new group must go through the dispatcher, where the checks are."""
    return compares_shapes() or os.environ.get("TORCH_DIST_NAN_CHECK") == "1"


def wrap(backend: Backend, store: dist.Store) -> Any:
    """The backend, inside PyTorch's debug wrapper if that is asked for."""
    if not compares_shapes():
        return backend
    return dist.distributed_c10d._create_process_group_wrapper(
        backend, "c10d_rs", store, backend.rank(), backend.size(), backend.options._timeout
    )


def compare_shapes(backend: Backend, method: Method, given: tuple[Any, ...]) -> None:
    """Does the wrapper's job where that cannot hold our backend. The group checks the rest."""
    if (index := _COMPARED.get(method.name)) is None:
        return
    with as_if_unobserved():
        is_uneven = len({tensor.shape for tensor in leaves(given[1 - index : 2 - index])}) > 1
        is_exempt = is_uneven and method.name in ("allgather", "reduce_scatter")
        shape = [] if is_exempt else list(next(leaves(given[index])).shape[:_DIMENSIONS])
        own = torch.tensor(shape + [-1] * (_DIMENSIONS - len(shape)), device="cpu")
        rows = own.new_empty(backend.size(), _DIMENSIONS)
        backend.all_gather_unseen(list(rows), own, blocking())
        shapes = [[length for length in row if length >= 0] for row in rows.tolist()]
    for rank, theirs in enumerate(shapes):
        if theirs != shape:
            raise RuntimeError(
                f"Detected mismatch between collectives on ranks: in {method.name}, "
                f"rank {rank} has shape {theirs} where rank {backend.rank()} has {shape}"
            )

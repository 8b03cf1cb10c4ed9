"""The check of `TORCH_DISTRIBUTED_DEBUG=DETAIL` that ranks agree on shapes.

The group itself checks all else. PyTorch's debug wrapper would talk through real Gloo, where the
calls of callbacks have no order, and before 2.14 it cannot hold our backend.
"""

from typing import Any

import torch

from ._methods import Method
from ._tensors import AllGather, leaves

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


def compare(method: Method, given: tuple[Any, ...], size: int, all_gather: AllGather) -> None:
    if (index := _COMPARED.get(method.name)) is None:
        return
    is_uneven = len({tensor.shape for tensor in leaves(given[1 - index : 2 - index])}) > 1
    is_exempt = is_uneven and method.name in ("allgather", "reduce_scatter")
    shape = [] if is_exempt else list(next(leaves(given[index])).shape[:_DIMENSIONS])
    own = torch.tensor(shape + [-1] * (_DIMENSIONS - len(shape)), device="cpu")
    rows = own.new_empty(size, _DIMENSIONS)
    all_gather(list(rows), own)
    for rank, row in enumerate(rows.tolist()):
        if (theirs := [length for length in row if length >= 0]) != shape:
            raise RuntimeError(
                f"Detected mismatch between collectives on ranks: in {method.name}, "
                f"rank {rank} has shape {theirs} where this rank has {shape}"
            )

"""Tensors that the ranks of a host can reach directly."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from . import _native


def empty(
    *size: int | Sequence[int], dtype: torch.dtype | None = None, requires_grad: bool = False
) -> Tensor:
    """Like `torch.empty`, but in memory that the other ranks on this host can reach directly.

    If all ranks pass such tensors, or contiguous views of them, a large collective is not staged.
    With any other tensor or backend it works as usual. Its storage cannot be resized.
    """
    model = torch.empty(*size, dtype=dtype, device="meta")
    tensor = torch.empty(0, dtype=model.dtype, device="cpu")
    if not model.nbytes:
        return tensor.resize_(model.shape).requires_grad_(requires_grad)
    memory = _native.SharedMemory(model.nbytes)
    # The stable ABI of Python 3.10 has no buffer protocol, so an array of `ctypes` provides it.
    array = (ctypes.c_byte * model.nbytes).from_address(memory.address)
    vars(array)["owner"] = memory
    storage = torch.frombuffer(array, dtype=torch.uint8).untyped_storage()
    return tensor.set_(storage, 0, model.shape).requires_grad_(requires_grad)

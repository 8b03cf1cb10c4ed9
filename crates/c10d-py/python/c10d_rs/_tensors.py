"""Tensors as plain memory: their own if they are contiguous, and else that of a staging copy."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from . import _native
    from ._native import _Span

_PLAIN = (Tensor, torch.nn.Parameter)
_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
_DELIVERING = threading.RLock()


def _span(tensor: Tensor) -> _Span | None:
    """The tensor's own memory, if that holds its values in order."""
    if not tensor.is_cpu:
        raise NotImplementedError(
            f"the c10d_rs backend takes only CPU tensors, and this one is on {tensor.device}"
        )
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise NotImplementedError(
            "the c10d_rs backend takes only dense tensors, "
            "and this one is sparse, nested, quantized or opaque"
        )
    kind = type(tensor)
    if kind not in _PLAIN and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return None
    storage = tensor.untyped_storage()
    address, size = tensor.data_ptr(), tensor.nbytes
    if size and not storage.nbytes():
        if tensor._is_zerotensor():
            return None
        raise ValueError("the tensor's storage has been freed")
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return None
    if size and address + size > storage.data_ptr() + storage.nbytes():
        raise ValueError("the tensor is larger than its storage")
    return None if address % tensor.itemsize else (storage, address, size, _NAMES[tensor.dtype])


def _copy_back(tensor: Tensor, copy: Tensor) -> None:
    """An expanded tensor repeats its elements, so it can only hold a result that does too."""
    once = tuple(slice(None if stride else 1) for stride in tensor.stride())
    if 0 in tensor.stride():
        repeated = copy[once].expand_as(copy).contiguous()
        if not torch.equal(repeated.view(-1).view(torch.uint8), copy.view(-1).view(torch.uint8)):
            raise ValueError("an expanded tensor cannot hold this result; clone it first")
        tensor, copy = tensor[once], copy[once]
    # As with Gloo, autograd does not see the change.
    tensor.data.copy_(copy)


def _overlap(spans: Sequence[_Span]) -> bool:
    ranges = sorted((address, address + size) for _, address, size, _ in spans if size)
    return any(start < end for (_, end), (start, _) in pairwise(ranges))


class Operands:
    """The tensors of one call. A staging copy is filled only after the `earlier` work has ended."""

    __slots__ = ("_earlier", "outputs", "staged")

    def __init__(self, earlier: _native.Work | None = None) -> None:
        self._earlier = earlier
        self.outputs: list[Tensor] = []
        self.staged: list[tuple[Tensor, Tensor]] = []

    def _stage(self, tensor: Tensor, *, filled: bool) -> tuple[Tensor, _Span]:
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        if filled:
            if self._earlier is not None:
                self._earlier.wait()
            copy.copy_(tensor.detach())
        return copy, (copy.untyped_storage(), copy.data_ptr(), copy.nbytes, _NAMES[copy.dtype])

    def read(self, tensors: Sequence[Tensor]) -> list[_Span]:
        return [_span(tensor) or self._stage(tensor, filled=True)[1] for tensor in tensors]

    def write(self, tensors: Sequence[Tensor], *, in_place: bool = False) -> list[_Span]:
        own = [_span(tensor) for tensor in tensors]
        # Tied weights in one coalesced call would be reduced twice.
        if in_place and len(own) > 1 and _overlap([span for span in own if span]):
            own = [None] * len(own)
        spans = []
        for tensor, span in zip(tensors, own, strict=True):
            if span is None:
                copy, span = self._stage(tensor, filled=in_place)
                self.staged.append((tensor, copy))
            spans.append(span)
        self.outputs += tensors
        return spans

    def deliver(self) -> None:
        """Copies the staged results into their tensors, once, after the call has succeeded."""
        if self.staged:
            with _DELIVERING, torch.inference_mode():
                while self.staged:
                    _copy_back(*self.staged[-1])
                    self.staged.pop()

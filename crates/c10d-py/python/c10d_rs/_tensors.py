"""Tensors as plain memory: their own if they are contiguous, and else that of a stand-in."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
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
    storage, address, size = tensor.untyped_storage(), tensor.data_ptr(), tensor.nbytes
    if size and not storage.nbytes():
        if tensor._is_zerotensor():
            return None
        raise ValueError("the tensor's storage has been freed")
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return None
    if size and address + size > storage.data_ptr() + storage.nbytes():
        raise ValueError("the tensor is larger than its storage")
    return None if address % tensor.itemsize else (storage, address, size, _NAMES[tensor.dtype])


def _stand_in(tensor: Tensor, *, filled: bool) -> tuple[Tensor, _Span]:
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    if filled:
        copy.copy_(tensor.detach())
    return copy, (copy.untyped_storage(), copy.data_ptr(), copy.nbytes, _NAMES[copy.dtype])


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


def inputs(tensors: Sequence[Tensor]) -> list[_Span]:
    return [_span(tensor) or _stand_in(tensor, filled=True)[1] for tensor in tensors]


class Outputs:
    """The tensors that a call writes to."""

    __slots__ = ("stand_ins", "tensors")

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.stand_ins: list[tuple[Tensor, Tensor]] = []

    def add(self, tensors: Sequence[Tensor], *, in_place: bool = False) -> list[_Span]:
        spans = []
        for tensor in tensors:
            span = _span(tensor)
            if span is None:
                copy, span = _stand_in(tensor, filled=in_place)
                self.stand_ins.append((tensor, copy))
            spans.append(span)
        self.tensors += tensors
        return spans

    def deliver(self) -> None:
        """Empties the stand-ins into their tensors, once, after the call has succeeded."""
        if self.stand_ins:
            with _DELIVERING, torch.inference_mode():
                while self.stand_ins:
                    _copy_back(*self.stand_ins[-1])
                    self.stand_ins.pop()

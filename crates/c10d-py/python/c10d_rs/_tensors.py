"""Plain copies, for tensors whose own memory does not hold their values in order on the host."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from . import _native

# Takes a tensor for each rank to fill, and this rank's own.
AllGather = Callable[[list[Tensor], Tensor], object]

_DELIVERING = threading.RLock()


def leaves(operand: Any) -> Iterator[Tensor]:
    """The tensors of an argument, which may be a list or a list of lists."""
    if isinstance(operand, Tensor):
        yield operand
    elif isinstance(operand, list | tuple):
        for item in operand:
            yield from leaves(item)


def _replace(operand: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(operand, list | tuple):
        return [_replace(item, change) for item in operand]
    return change(operand) if isinstance(operand, Tensor) else operand


def _overlap(tensors: Sequence[Tensor]) -> bool:
    """Whether any two tensors may share an element."""

    def addresses(tensor: Tensor) -> tuple[int, int]:
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        span = 1 + sum((length - 1) * stride for length, stride in steps)
        return tensor.data_ptr(), tensor.data_ptr() + span * tensor.itemsize

    dense = [it for it in tensors if it.numel() and it.layout is torch.strided]
    return any(start < end for (_, end), (start, _) in pairwise(sorted(map(addresses, dense))))


def _copy_back(tensor: Tensor, copy: Tensor) -> None:
    """An expanded tensor repeats its elements, so it can only hold a result that does too."""
    once = tuple(slice(None if stride else 1) for stride in tensor.stride())
    if 0 in tensor.stride() and tensor.numel():
        repeated = copy[once].expand_as(copy).contiguous()
        if not torch.equal(repeated.view(-1).view(torch.uint8), copy.view(-1).view(torch.uint8)):
            raise ValueError("an expanded tensor cannot hold this result; clone it first")
        tensor, copy = tensor[once], copy[once]
    # As with Gloo, autograd does not see the change.
    tensor.data.copy_(copy)
    if not tensor.is_cpu:
        # The program may go on with the tensor on another stream than this thread's.
        torch.accelerator.current_stream(tensor.device).synchronize()


class Staging:
    """The copies of one call. They are filled only after `settle` has waited for earlier calls."""

    def __init__(self, settle: Callable[[], None]) -> None:
        self._settle = settle
        self.results: list[tuple[Tensor, Tensor]] = []

    def plain(self, operand: Any, role: str) -> Any:
        """The argument with plain tensors in it. `role` is a letter of `Method.roles`."""
        # Tied weights in one coalesced call would be reduced twice.
        tensors = list(leaves(operand))
        are_tied = role == "u" and len(tensors) > 1 and _overlap(tensors)

        def stage(tensor: Tensor) -> Tensor:
            return tensor if _native.is_plain(tensor) and not are_tied else self._copy(tensor, role)

        return _replace(operand, stage)

    def _copy(self, tensor: Tensor, role: str) -> Tensor:
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise NotImplementedError(
                "the c10d_rs backend takes only dense tensors, and sparse ones in all_reduce; "
                "this one is sparse, nested, quantized or opaque"
            )
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        if role != "w":
            self._settle()
            copy.copy_(tensor.detach())
        if role != "r":
            self.results.append((tensor, copy))
        return copy

    def deliver(self) -> None:
        """Copies the results into their tensors, once, after the call has succeeded."""
        with _DELIVERING, torch.inference_mode(), as_if_unobserved():
            while self.results:
                _copy_back(*self.results[-1])
                self.results.pop()


@contextmanager
def as_if_unobserved() -> Iterator[None]:
    """Hides our own operations on tensors from modes and subclasses, as Gloo's are hidden."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield

"""A call's event in PyTorch's profiler."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor


def is_on() -> bool:
    return bool(torch._C._autograd._profiler_enabled())


def begin(name: str, tensors: Iterable[Tensor]) -> Callable[[], None]:
    """Gives a function that ends the event. Any thread may call that, once."""
    record = torch.autograd._record_function_with_args_enter(name, *tensors)
    ended = torch.futures.Future()
    torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(record, ended)
    return lambda: ended.set_result(None)

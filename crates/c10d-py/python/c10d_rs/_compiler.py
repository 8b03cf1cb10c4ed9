"""Keeping `torch.compile` out of this package.

Inside a compiled function, it tries to compile every Python function that runs, also those that
C++ calls. Gloo has none.
"""

from collections.abc import Callable
from types import FunctionType
from typing import TypeVar

# Unlike `torch.compiler.disable`, this neither imports the compiler nor adds to each call.
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

_Function = TypeVar("_Function", bound=Callable[..., object])
_Class = TypeVar("_Class", bound=type)


def never_compiled(function: _Function) -> _Function:
    """Has the compiler skip a function, and all that it calls."""
    skip = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
    set_code_exec_strategy(function.__code__, skip)
    vars(function)["_torchdynamo_disable"] = True
    return function


def methods_never_compiled(cls: _Class) -> _Class:
    for member in vars(cls).values():
        if isinstance(member, FunctionType):
            never_compiled(member)
    return cls

"""The way from the dispatcher to our backend before PyTorch 2.14, which can call only C++ ones.

Each operator gets a kernel at the last key before the devices' own. That takes the calls on our
groups, and passes all others on.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch._C import DispatchKey, DispatchKeySet

from ._backend import DISPATCH, IS_SUBCLASS, Backend
from ._compiler import methods_never_compiled, never_compiled
from ._methods import METHODS, Method
from ._work import Work

_DEVICE_KEYS = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)
_TRANSFER_ARGUMENTS = ("output_split_sizes", "input_split_sizes", "dst", "src", "tag")

# Takes the backend and the operator's arguments by name.
_Handler = Callable[[Backend, dict[str, Any]], Any]


@methods_never_compiled
class _Courier(dist.ProcessGroup):
    """C++ keeps a work of Python's alive only if a method of a group has returned it."""

    def __init__(self, work: Work) -> None:
        super().__init__(0, 1)
        self._work = work

    def barrier(self, _: object) -> Work:
        return self._work


def _operator(boxed: torch.ScriptObject) -> Any:
    if boxed._has_method("op"):
        return boxed.op()
    # The oldest versions do not let Python look inside, so it is found in the call that led here.
    if (dispatch := DISPATCH.get()) is None:
        raise NotImplementedError(
            f"on PyTorch {torch.__version__}, the c10d_rs backend cannot tell which ReduceOp this "
            "is; call it through torch.distributed, or use the functional collectives"
        )
    for argument in dispatch.arguments:
        op = getattr(argument, "reduceOp", argument)
        if type(op) in (dist.ReduceOp, dist.ReduceOp.RedOpType):
            return getattr(op, "op", op)
    return dist.ReduceOp.SUM


def _options(arguments: dict[str, Any]) -> SimpleNamespace:
    op = arguments.get("reduce_op")
    return SimpleNamespace(
        asyncOp=arguments.get("async_op", True),
        timeout=timedelta(milliseconds=arguments.get("timeout", -1)),
        rootRank=arguments.get("root_rank", 0),
        reduceOp=SimpleNamespace(op=None if op is None else _operator(op)),
    )


def _start(method: Method, backend: Backend, arguments: dict[str, Any]) -> Any:
    tensors = list(arguments.values())[: len(method.roles.rstrip("-"))]
    given = (*tensors, *(arguments[name] for name in _TRANSFER_ARGUMENTS if name in arguments))
    work = backend.start(method, given, _options(arguments))
    boxed = dist.ProcessGroup.barrier(_Courier(work), dist.BarrierOptions()).boxed()
    returns = getattr(torch.ops.c10d, method.operator).default._schema.returns
    return (tensors[0], boxed) if len(returns) == 2 else boxed


def _monitored_barrier(backend: Backend, arguments: dict[str, Any]) -> None:
    backend.monitored_barrier(_options(arguments))


def _kernel(name: str, handler: _Handler) -> Callable[..., Any]:
    operator = getattr(torch.ops.c10d, name).default
    defaults = {argument.name: argument.default_value for argument in operator._schema.arguments}
    group_index = list(defaults).index("process_group")

    @never_compiled
    def kernel(keys: DispatchKeySet, *given: Any) -> Any:
        group = dist.ProcessGroup.unbox(given[group_index])
        backend = getattr(group, "_backend", None)
        if not isinstance(backend, Backend) or keys.has(DispatchKey.Meta):
            with torch._C.DisableTorchFunction():
                return operator.redispatch(keys & _DEVICE_KEYS, *given)
        if keys.has(DispatchKey.CUDA):
            # This refuses it, unless the group stands in for Gloo.
            group._get_backend(torch.device("cuda"))
        return handler(backend, defaults | dict(zip(defaults, given, strict=False)))

    return kernel


@functools.cache
def install() -> torch.library.Library:
    """The kernels last as long as the library, which the cache keeps."""
    handlers: dict[str, _Handler] = {it.operator: functools.partial(_start, it) for it in METHODS}
    handlers["monitored_barrier_"] = _monitored_barrier
    if IS_SUBCLASS:
        # Backends in Python came to have this one later than the rest.
        late = ["gather_into_tensor_"] if torch.__version__ < "2.16.0.dev" else []
        handlers = {name: handlers[name] for name in late}
    library = torch.library.Library("c10d", "IMPL")
    for name, handler in handlers.items():
        if hasattr(torch.ops.c10d, name):
            library.impl(name, _kernel(name, handler), "BackendSelect", with_keyset=True)
    return library

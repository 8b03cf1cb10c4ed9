"""The options of a call, which PyTorch's methods take as an object or one by one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from torch.distributed import ReduceOp

# One of PyTorch's classes such as `AllreduceOptions`, which have no common base.
Options = Any

_OPS: dict[int, str] = {int(op): name for name, op in ReduceOp.RedOpType.__members__.items()}


def options(given: Sequence[Any], named: Mapping[str, Any], *fields: str) -> Options:
    """Takes the last arguments of a method: its options, or else their `fields` and a timeout."""
    opts = given[0] if given else named.get("opts")
    if hasattr(opts, "asyncOp"):
        return opts
    names = (*fields, "timeout")
    values = dict(zip(names, given, strict=False), **named)
    if len(values) < len(given) + len(named) or not values.keys() <= set(names):
        raise TypeError(f"expected an object of options, or else {', '.join(names)}")
    op = values.get("op", ReduceOp.SUM)
    return SimpleNamespace(
        rootRank=int(values.get("root", 0)),
        reduceOp=op if hasattr(op, "op") else ReduceOp(op),
        timeout=values.get("timeout"),
        asyncOp=True,
    )


def op_name(opts: Options) -> str:
    return _OPS[int(opts.reduceOp.op)]

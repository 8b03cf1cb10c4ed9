"""What PyTorch's dispatcher calls once modes, tracers and subclasses have had their say."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend as TorchBackend

from . import _native, _profiling, _shapes, _sparse
from ._compiler import methods_never_compiled, never_compiled
from ._completer import Completers
from ._methods import METHODS, TRANSFERS, Method
from ._tensors import AllGather, Staging, as_if_unobserved, leaves
from ._work import Work

NAME = "c10d_rs"
# Before 2.14, PyTorch's `Backend` cannot have a subclass in Python, and `_kernels` calls ours.
IS_SUBCLASS = torch.__version__ >= "2.14.0.dev"
_Base: Any = TorchBackend if IS_SUBCLASS else object
_BY_NAME = {method.name: method for method in METHODS}
# PyTorch's debug wrapper keeps only the C++ half of a backend alive.
_OPEN: set[Backend] = set()


class Dispatch(NamedTuple):
    """A call that `ProcessGroup` has handed to the dispatcher."""

    arguments: tuple[Any, ...]
    # The works that the backend has made for it.
    works: list[Work]


DISPATCH: ContextVar[Dispatch | None] = ContextVar("c10d_rs.dispatch", default=None)


def blocking(timeout: timedelta | None = None) -> SimpleNamespace:
    """The options of a call that has no root and no operator."""
    return SimpleNamespace(asyncOp=False, timeout=timeout)


@methods_never_compiled
class Backend(_Base):
    supports_coalescing = False
    supports_splitting = True
    supports_shrinking = True

    def __init__(
        self, native: _native.Group | None, rank: int, size: int, timeout: timedelta
    ) -> None:
        if IS_SUBCLASS:
            super().__init__(rank, size)
        # The last queued call, if it writes to copies that may not have been delivered yet.
        self.undelivered: Work | None = None
        self.compares_shapes = False
        self._rank, self._size = rank, size
        self._options = TorchBackend.Options(NAME, timeout)
        if native is not None:
            self._attach(native)

    def _attach(self, native: _native.Group) -> None:
        self.native = native
        self.completers = Completers(native)
        _OPEN.add(self)

    def start(self, method: Method, given: tuple[Any, ...], options: Any) -> Work:
        with as_if_unobserved():
            if self.compares_shapes:
                _shapes.compare(method, given, self._size, self._all_gather(options))
            is_sparse = method.name == "allreduce" and any(it.is_sparse for it in leaves(given))
            end_event = None
            if _profiling.is_on():
                name = f"{NAME}:{'sparse_' if is_sparse else ''}{method.event}"
                inputs = given[1] if method.roles.startswith("wr") else given[:1]
                end_event = _profiling.begin(name, leaves(inputs))
            try:
                work = (self._sum_sparse if is_sparse else self._start)(method, given, options)
            except BaseException:
                if end_event is not None:
                    end_event()
                raise
        if end_event is not None:
            work.profile(end_event)
        if (dispatch := DISPATCH.get()) is not None:
            dispatch.works.append(work)
        return work

    def _start(self, method: Method, given: tuple[Any, ...], options: Any) -> Work:
        is_transfer = method.name in TRANSFERS
        if not is_transfer:
            self.deliver()
        staging = Staging((lambda: None) if is_transfer else self.native.settle)
        roles = self._roles(method, options)
        plain = [staging.plain(operand, role) for operand, role in zip(given, roles, strict=True)]
        native, outputs = self.native.start(method.name, tuple(plain), options)
        work = Work(native, list(leaves(given[0])) if outputs else [], self.completers)
        if staging.results and native is None:
            staging.deliver()
        elif staging.results:
            work.staging = staging
            self.undelivered = self.undelivered if is_transfer else work
        return work

    def _roles(self, method: Method, options: Any) -> str:
        """What this rank does with each argument. A tensor that is only read may be read-only."""
        is_root = getattr(options, "rootRank", 0) == self._rank
        if method.name == "broadcast":
            return "r" if is_root else "w"
        if method.name in ("reduce", "gather_single") and not is_root:
            return "r" * len(method.roles)
        return method.roles

    def _sum_sparse(self, method: Method, given: tuple[Any, ...], options: Any) -> Work:
        (tensor,) = leaves(given)
        if options is not None and int(options.reduceOp.op) != int(dist.ReduceOp.SUM):
            raise NotImplementedError("all_reduce: sparse tensors can only be summed")
        _sparse.all_reduce(tensor, self._size, self._all_gather(options))
        return Work(None, [tensor], self.completers)

    def _all_gather(self, options: Any) -> AllGather:
        """For calls of our own, which block and get no event."""
        at_once = blocking(getattr(options, "timeout", None))
        return lambda outputs, own: self._start(_BY_NAME["allgather"], (outputs, own), at_once)

    def deliver(self) -> None:
        """A call sees the results of those before it, even if the program never waits for them."""
        work = self.undelivered
        # In a callback, a work that has yet to end is a later one.
        if work is not None and work.has_ended(0 if self.native.is_in_place else None):
            work.exception()
            self.undelivered = None

    def monitored_barrier(self, options: Any = None, wait_all_ranks: bool = False) -> None:
        """Any barrier names all the ranks that are missing."""
        timeout = getattr(options, "timeout", options)
        self.start(_BY_NAME["barrier"], (), blocking(timeout))

    def subgroup(self, ranks: Sequence[int], timeout: timedelta) -> Backend | None:
        """It shares this group's connections and threads."""
        if self._rank not in ranks:
            return None
        native = self.native.subgroup(ranks, timeout)
        return Backend(native, ranks.index(self._rank), len(ranks), timeout)

    def split(self, store: dist.Store, ranks: Sequence[int], options: Any) -> Backend | None:
        return self.subgroup(ranks, options._timeout)

    def shrink(self, excluded: Sequence[int], flags: int = 0, options: Any = None) -> Backend:
        """PyTorch ends this group afterwards, by aborting it if the `flags` say so."""
        ranks = sorted(set(range(self._size)) - set(excluded))
        timeout = (options or self._options)._timeout
        native = self.native.shrink_to(ranks, timeout)
        return Backend(native, ranks.index(self._rank), len(ranks), timeout)

    def set_timeout(self, timeout: timedelta) -> None:
        self.native.set_timeout(timeout)
        self._options._timeout = timeout

    _set_default_timeout = set_timeout

    def abort(self) -> None:
        self.native.abort("the program aborted the group")
        _OPEN.discard(self)
        self.completers.close()

    def shutdown(self) -> None:
        """Only warns of a failure, since PyTorch has yet to forget the group."""
        _OPEN.discard(self)
        try:
            self.native.close()
        except dist.DistBackendError as error:
            warnings.warn(f"the group had failed unnoticed: {error}", stacklevel=4)
        finally:
            self.completers.close()
        if self.undelivered is not None:
            self.undelivered.exception()
        self.undelivered = None

    @property
    def options(self) -> Any:
        return self._options

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def getBackendName(self) -> str:
        return NAME

    name = _get_backend_name = getBackendName

    def eager_connect_single_device(self, device: torch.device) -> None:
        """The ranks have connected already."""

    def _get_sequence_number_for_group(self) -> int:
        return self.native.issued()

    def _set_sequence_number_for_group(self) -> None:
        """The calls are counted from the start."""


def _options(method: Method, rest: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """The last arguments of a method are its options, or else their fields one by one."""
    options = rest[0] if rest else named.get("opts")
    if hasattr(options, "asyncOp") or not (rest or named):
        return options
    fields = ["root"] * (method.name in ("broadcast", "reduce", "gather", "scatter"))
    fields += ["op"] * ("reduce" in method.name) + ["timeout"]
    values = dict(zip(fields, rest, strict=False), **named)
    if len(values) < len(rest) + len(named) or not values.keys() <= set(fields):
        raise TypeError(f"{method.name} ends with its options, or else with {', '.join(fields)}")
    op = values.get("op", dist.ReduceOp.SUM)
    return SimpleNamespace(
        rootRank=values.get("root", 0),
        reduceOp=op if hasattr(op, "op") else dist.ReduceOp(op),
        timeout=values.get("timeout"),
        asyncOp=True,
    )


def _backend_method(method: Method) -> Callable[..., Work]:
    count = len(method.roles)

    @never_compiled
    def call(self: Backend, *given: Any, **named: Any) -> Work:
        return self.start(method, given[:count], _options(method, given[count:], named))

    return call


for _method in METHODS:
    for _name in (_method.name, _method.old_name or _method.name):
        setattr(Backend, _name, _backend_method(_method))

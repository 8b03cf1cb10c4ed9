"""The process group: PyTorch's methods, each turned into calls of the native group."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import _native
from ._futures import FutureCompleter
from ._options import Options, op_name, options
from ._tensors import Operands
from ._work import Work

if TYPE_CHECKING:
    from ._native import _Call

NAME = "c10d_rs"
_UNSET = timedelta(milliseconds=-1)


def create(settings: Options, _: object) -> ProcessGroup:
    """Within a default group of ours, a new group shares its connections and threads."""
    store = settings.store
    ranks = settings.global_ranks_in_group
    timeout = settings.timeout
    rank, size = settings.group_rank, settings.group_size
    world = dist.group.WORLD
    if ranks and isinstance(world, ProcessGroup):
        return ProcessGroup(world._native.subgroup(ranks, timeout), store, rank, size)
    base = store._underlying_non_prefix_store
    server = (base.host, base.port) if isinstance(base, dist.TCPStore) else None
    return ProcessGroup(_native.Group(store, server, rank, size, timeout), store, rank, size)


def _list(tensors: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _only(items: Any) -> Any:
    """A list form has one entry for each device of the rank; PyTorch also takes the entry alone."""
    if isinstance(items, Tensor):
        return items
    if len(items) != 1:
        raise ValueError(f"a rank takes part with one tensor, and not with {len(items)}")
    return items[0]


def _blocks(lists: Any) -> Sequence[Tensor]:
    is_nested = lists and not isinstance(lists[0], Tensor)
    return list(_only(lists) if is_nested else lists)


class ProcessGroup(dist.ProcessGroup):
    # PyTorch asks a group for its backend, and reads these there. This group is its own backend.
    supports_coalescing = False
    supports_splitting = True

    def __init__(self, native: _native.Group, store: dist.Store, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self._native = native
        self._store = store
        self._name = self._description = ""
        self._completer = FutureCompleter(native)
        # The last queued call.
        self._last: _native.Work | None = None
        # The last queued call, if it writes to staging copies that may not be copied back yet.
        self._undelivered: Work | None = None

    def _begin(self) -> Operands:
        """A call sees the results of those before it, even if the program never waits for them."""
        if (work := self._undelivered) is not None:
            work.has_ended(math.inf)
            work.exception()
            self._undelivered = None
        return Operands(self._last)

    def _submit(self, calls: list[_Call], operands: Operands, opts: Options) -> Work:
        timeout = opts.timeout
        timeout = None if timeout == _UNSET else timeout
        if not opts.asyncOp:
            self._native.run(calls, timeout)
            operands.deliver()
            return Work(None, operands, self._completer)
        self._last = native = self._native.start(calls, timeout)
        work = Work(native, operands, self._completer)
        if operands.staged:
            self._undelivered = work
        return work

    def _in_place(self, name: str, tensors: Sequence[Tensor], opts: Options, *rest: object) -> Work:
        operands = self._begin()
        spans = operands.write(tensors, in_place=True)
        return self._submit([(name, (), [span], *rest) for span in spans], operands, opts)

    def _out_of_place(
        self,
        name: str,
        targets: Sequence[Tensor | Sequence[Tensor]],
        sources: Sequence[Tensor | Sequence[Tensor]],
        opts: Options,
        *rest: object,
    ) -> Work:
        """One call for each pair of an output and an input."""
        operands = self._begin()
        calls: list[_Call] = [
            (name, operands.read(_list(source)), operands.write(_list(target)), *rest)
            for target, source in zip(targets, sources, strict=True)
        ]
        return self._submit(calls, operands, opts)

    def barrier(self, *given: Any, **named: Any) -> Work:
        opts = options(given, named)
        return self._submit([("barrier", (), ())], self._begin(), opts)

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Any barrier names all the ranks that are missing."""
        self.barrier(SimpleNamespace(timeout=timeout, asyncOp=False))

    def broadcast(self, tensors: Any, *given: Any, **named: Any) -> Work:
        opts = options(given, named, "root")
        return self._in_place("broadcast", [_only(tensors)], opts, opts.rootRank)

    def allreduce(self, tensors: Any, *given: Any, **named: Any) -> Work:
        opts = options(given, named, "op")
        return self._in_place("all_reduce", [_only(tensors)], opts, op_name(opts))

    def allreduce_coalesced(self, tensors: Sequence[Tensor], *given: Any, **named: Any) -> Work:
        opts = options(given, named, "op")
        return self._in_place("all_reduce", tensors, opts, op_name(opts))

    def reduce(self, tensors: Any, *given: Any, **named: Any) -> Work:
        opts = options(given, named, "root", "op")
        return self._in_place("reduce", [_only(tensors)], opts, op_name(opts), opts.rootRank)

    def allgather(self, outputs: Any, tensors: Any, *given: Any, **named: Any) -> Work:
        opts = options(given, named)
        return self._out_of_place("all_gather", [_blocks(outputs)], [_only(tensors)], opts)

    def allgather_coalesced(
        self,
        outputs: Sequence[Sequence[Tensor]],
        tensors: Sequence[Tensor],
        *given: Any,
        **named: Any,
    ) -> Work:
        opts = options(given, named)
        return self._out_of_place("all_gather", list(zip(*outputs, strict=True)), tensors, opts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, *given: Any, **named: Any) -> Work:
        opts = options(given, named)
        return self._out_of_place("all_gather_single", [output], [tensor], opts)

    def all_gather_single_coalesced(
        self, outputs: Sequence[Tensor], tensors: Sequence[Tensor], *given: Any, **named: Any
    ) -> Work:
        opts = options(given, named)
        return self._out_of_place("all_gather_single", outputs, tensors, opts)

    def gather(self, outputs: Any, tensors: Any, *given: Any, **named: Any) -> Work:
        opts = options(given, named, "root")
        return self._out_of_place(
            "gather", [_blocks(outputs)], [_only(tensors)], opts, opts.rootRank
        )

    def gather_single(self, output: Tensor, tensor: Tensor, *given: Any, **named: Any) -> Work:
        opts = options(given, named, "root")
        outputs = [output] if opts.rootRank == self.rank() else []
        return self._out_of_place("gather_single", [outputs], [tensor], opts, opts.rootRank)

    def scatter(self, outputs: Any, tensors: Any, *given: Any, **named: Any) -> Work:
        opts = options(given, named, "root")
        return self._out_of_place(
            "scatter", [_only(outputs)], [_blocks(tensors)], opts, opts.rootRank
        )

    def reduce_scatter(self, outputs: Any, tensors: Any, *given: Any, **named: Any) -> Work:
        opts = options(given, named, "op")
        return self._out_of_place(
            "reduce_scatter", [_only(outputs)], [_blocks(tensors)], opts, op_name(opts)
        )

    def reduce_scatter_single(
        self, output: Tensor, tensor: Tensor, *given: Any, **named: Any
    ) -> Work:
        opts = options(given, named, "op")
        return self._out_of_place("reduce_scatter_single", [output], [tensor], opts, op_name(opts))

    def reduce_scatter_single_coalesced(
        self, outputs: Sequence[Tensor], tensors: Sequence[Tensor], *given: Any, **named: Any
    ) -> Work:
        opts = options(given, named, "op")
        return self._out_of_place("reduce_scatter_single", outputs, tensors, opts, op_name(opts))

    def alltoall(
        self, outputs: Sequence[Tensor], tensors: Sequence[Tensor], *given: Any, **named: Any
    ) -> Work:
        opts = options(given, named)
        return self._out_of_place("all_to_all", [outputs], [tensors], opts)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        *given: Any,
        **named: Any,
    ) -> Work:
        opts = options(given, named)
        sent = self._split(tensor, input_splits)
        received = self._split(output, output_splits)
        return self._out_of_place("all_to_all_single", [output], [tensor], opts, sent, received)

    def _split(self, tensor: Tensor, rows: Sequence[int]) -> list[int]:
        """The bytes in each rank's rows."""
        rows = rows or [len(tensor) // self.size()] * self.size()
        if sum(rows) != len(tensor) or min(rows) < 0:
            raise ValueError(f"all_to_all_single: {len(tensor)} rows do not split into {rows}")
        return [count * math.prod(tensor.shape[1:]) * tensor.itemsize for count in rows]

    # The names that older versions of PyTorch call.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    gather_into_tensor = gather_single
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def send(self, tensors: Sequence[Tensor], peer: int, tag: int) -> Work:
        operands = Operands()
        native = self._native.send(operands.read([_only(tensors)])[0], peer, tag)
        return Work(native, operands, self._completer, is_ordered=False)

    def recv(self, tensors: Sequence[Tensor], peer: int | None, tag: int) -> Work:
        operands = Operands()
        native = self._native.recv(operands.write([_only(tensors)])[0], peer, tag)
        return Work(native, operands, self._completer, is_ordered=False)

    def recv_anysource(self, tensors: Sequence[Tensor], tag: int) -> Work:
        return self.recv(tensors, None, tag)

    recvAnysource = recv_anysource

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        **_: object,
    ) -> ProcessGroup | None:
        if self.rank() not in ranks:
            return None
        native = self._native.subgroup(ranks, timeout or dist.default_pg_timeout)
        store = dist.PrefixStore(f"{group_name}/", self._store)
        group = ProcessGroup(native, store, ranks.index(self.rank()), len(ranks))
        group._name = group_name or ""
        group._description = group_desc or ""
        return group

    def set_timeout(self, timeout: timedelta) -> None:
        self._native.set_timeout(timeout)

    def abort(self) -> None:
        self._native.abort("the program aborted the group")
        self._completer.close()

    def shutdown(self) -> None:
        """Only warns of a failure, since PyTorch has yet to forget the group."""
        try:
            self._native.close()
        except dist.DistBackendError as error:
            warnings.warn(f"the group had failed unnoticed: {error}", stacklevel=3)
        finally:
            self._completer.close()
        if self._undelivered is not None:
            self._undelivered.exception()
        self._last = self._undelivered = None

    # PyTorch's class keeps all the following in its C++ backends, of which this group has none.

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> dist.Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        """Empty during set-up, when a device would make PyTorch hook into C++ backends."""
        return [torch.device("cpu")] if self in dist.distributed_c10d._world.pg_map else []

    def _get_backend(self, device: torch.device) -> ProcessGroup:
        if device.type != "cpu":
            raise NotImplementedError(f"the c10d_rs backend takes only CPU tensors, not {device}")
        return self

    get_backend = _get_backend

    def eager_connect_single_device(self, device: torch.device) -> None:
        """The ranks have connected already."""

    def _get_sequence_number_for_group(self) -> int:
        return self._native.completed_calls()

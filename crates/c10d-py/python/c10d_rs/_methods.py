"""The calls of a process group, by the names that the parts of PyTorch have for them."""

from typing import NamedTuple


class Method(NamedTuple):
    # The method of `ProcessGroup` and `Backend`.
    name: str
    # The operator in `torch.ops.c10d`.
    operator: str
    # What Gloo calls it in a profile.
    event: str
    # A letter for each argument before the options: `r` for tensors that are read, `w` for those
    # that are written, `u` for those that are updated, and `-` for anything else.
    roles: str
    # The method's name in older versions of PyTorch.
    old_name: str | None = None


METHODS = [
    Method("barrier", "barrier", "barrier", ""),
    Method("broadcast", "broadcast_", "broadcast", "u"),
    Method("allreduce", "allreduce_", "all_reduce", "u"),
    Method("allreduce_coalesced", "allreduce_coalesced_", "all_reduce", "u"),
    Method("reduce", "reduce_", "reduce", "u"),
    Method("allgather", "allgather_", "all_gather", "wr"),
    Method("allgather_coalesced", "allgather_coalesced_", "all_gather", "wr"),
    Method("all_gather_single", "_allgather_base_", "all_gather", "wr", "_allgather_base"),
    Method(
        "all_gather_single_coalesced",
        "allgather_into_tensor_coalesced_",
        "all_gather",
        "wr",
        "allgather_into_tensor_coalesced",
    ),
    Method("gather", "gather_", "gather", "wr"),
    Method("gather_single", "gather_into_tensor_", "gather", "wr"),
    Method("scatter", "scatter_", "scatter", "wr"),
    Method("reduce_scatter", "reduce_scatter_", "reduce_scatter", "wr"),
    Method(
        "reduce_scatter_single",
        "_reduce_scatter_base_",
        "reduce_scatter",
        "wr",
        "_reduce_scatter_base",
    ),
    Method(
        "reduce_scatter_single_coalesced",
        "reduce_scatter_tensor_coalesced_",
        "reduce_scatter",
        "wr",
        "reduce_scatter_tensor_coalesced",
    ),
    Method("alltoall", "alltoall_", "all_to_all", "wr"),
    Method("all_to_all_single", "alltoall_base_", "all_to_all", "wr--", "alltoall_base"),
    Method("send", "send", "send", "r--"),
    Method("recv", "recv_", "recv", "w--"),
    Method("recv_anysource", "recv_any_source_", "recvAnySource", "w-"),
]
TRANSFERS = {"send", "recv", "recv_anysource"}

"""Every call of `torch.distributed`, as functions that return what the call left on this rank."""

import itertools
from datetime import timedelta
from functools import partial

import numpy
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from comparing import GLOO_ONLY_SUMS_SHARDS
from jobs import data
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import init_device_mesh

CASES = {}
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]
# The largest shape takes several passes through the window of the calls that take lists.
SHAPES = [(0,), (1,), (5, 3), (200_001,)]


def case(**choices):
    """Registers the function once for each combination of its keyword arguments."""

    def register(function):
        for values in itertools.product(*choices.values()):
            name = "-".join([function.__name__, *map(str, values)]).replace(" ", "")
            CASES[name] = partial(function, **dict(zip(choices, values, strict=True)))
        return function

    return register


def call(function, *arguments, async_op, **keywords):
    work = function(*arguments, async_op=async_op, **keywords)
    if async_op:
        work.wait()


def blocks(rank, size, shape, **keywords):
    return [data(rank, *shape, salt=salt, **keywords) for salt in range(size)]


BOTH = {"async_op": [False, True]}
SIZED = {"shape": SHAPES, **BOTH}


@case(op=["SUM", "PRODUCT", "MIN", "MAX"], dtype=[*FLOATS, *INTEGERS, torch.bool])
@case(op=["BAND", "BOR", "BXOR"], dtype=[*INTEGERS, torch.bool])
@case(op=["SUM"], dtype=[torch.complex64, torch.complex128])
@case(op=["AVG"], dtype=[torch.float32, torch.float64])
def arithmetic(rank, size, op, dtype):
    tensor = data(rank, 100, dtype=dtype)
    if op == "AVG":
        tensor *= size
    dist.all_reduce(tensor, getattr(ReduceOp, op))
    # Gloo adds bools as bytes.
    return tensor.view(torch.uint8) != 0 if dtype is torch.bool else tensor


@case(dtype=[*FLOATS, *INTEGERS, torch.bool, torch.complex64, torch.int16, torch.float8_e4m3fn])
def moving(rank, size, dtype):
    tensor = data(rank, 7, dtype=dtype)
    gathered = blocks(9, size, [7], dtype=dtype)
    dist.all_gather(gathered, tensor)
    dist.broadcast(tensor, 1)
    moved = torch.stack([it.view(torch.uint8) for it in [tensor, *gathered]])
    # Gloo refuses some of the types, so the case checks its own result.
    expected = [data(it, 7, dtype=dtype).view(torch.uint8) for it in [1, *range(size)]]
    assert torch.equal(moved, torch.stack(expected))
    return moved


@case(shape=[(), *SHAPES], **BOTH)
def all_reduce(rank, size, shape, async_op):
    call(dist.all_reduce, tensor := data(rank, *shape), async_op=async_op)
    return tensor


@case(**SIZED)
def broadcast(rank, size, shape, async_op):
    call(dist.broadcast, tensor := data(rank, *shape), size - 1, async_op=async_op)
    return tensor


@case(**SIZED)
def reduce(rank, size, shape, async_op):
    call(dist.reduce, tensor := data(rank, *shape), 1, ReduceOp.MAX, async_op=async_op)
    # On the other ranks, Gloo leaves partial results.
    return tensor if rank == 1 else None


@case(**SIZED)
def all_gather(rank, size, shape, async_op):
    call(dist.all_gather, output := blocks(9, size, shape), data(rank, *shape), async_op=async_op)
    return output


@case(**SIZED)
def all_gather_single(rank, size, shape, async_op):
    output = torch.cat(blocks(9, size, shape))
    call(dist.all_gather_into_tensor, output, data(rank, *shape), async_op=async_op)
    return output


@case(**SIZED)
def gather(rank, size, shape, async_op):
    output = blocks(9, size, shape) if rank == 1 else None
    call(dist.gather, data(rank, *shape), output, 1, async_op=async_op)
    return output


if hasattr(dist, "gather_single"):

    @case(**SIZED)
    def gather_single(rank, size, shape, async_op):
        output = torch.cat(blocks(9, size, shape)) if rank == 1 else None
        call(dist.gather_single, data(rank, *shape), output, 1, async_op=async_op)
        # Gloo may not have the call, so the case checks its own result.
        assert rank != 1 or torch.equal(output, torch.cat([data(it, *shape) for it in range(size)]))
        return output


@case(**SIZED)
def scatter(rank, size, shape, async_op):
    inputs = blocks(rank, size, shape) if rank == 1 else None
    call(dist.scatter, output := data(9, *shape), inputs, 1, async_op=async_op)
    return output, inputs


@case(**SIZED)
def reduce_scatter(rank, size, shape, async_op):
    inputs = blocks(rank, size, shape)
    call(dist.reduce_scatter, output := data(9, *shape), inputs, async_op=async_op)
    return output


@case(**SIZED)
def reduce_scatter_single(rank, size, shape, async_op):
    tensor = torch.cat(blocks(rank, size, shape))
    call(
        dist.reduce_scatter_tensor,
        output := data(9, *shape),
        tensor,
        ReduceOp.SUM if GLOO_ONLY_SUMS_SHARDS else ReduceOp.MIN,
        async_op=async_op,
    )
    return output, tensor


@case(**SIZED)
def all_to_all(rank, size, shape, async_op):
    call(
        dist.all_to_all,
        output := blocks(9, size, shape),
        blocks(rank, size, shape),
        async_op=async_op,
    )
    return output


@case(**SIZED)
def all_to_all_single(rank, size, shape, async_op):
    output, tensor = (torch.cat(blocks(seed, size, shape)) for seed in (9, rank))
    call(dist.all_to_all_single, output, tensor, async_op=async_op)
    return output


@case(dtype=[torch.float32, torch.bool, torch.complex64], **BOTH)
def uneven_splits(rank, size, dtype, async_op):
    sent = [(2 * rank + peer) % 4 for peer in range(size)]
    received = [(2 * peer + rank) % 4 for peer in range(size)]
    output = data(9, sum(received), 5, dtype=dtype)
    tensor = data(rank, sum(sent), 5, dtype=dtype)
    call(dist.all_to_all_single, output, tensor, received, sent, async_op=async_op)
    return output


@case()
def in_place_shards(rank, size):
    """Shards that are views of the whole tensor, as in FSDP, except on rank 0."""
    whole = data(rank, size, 1000)
    dist.all_gather_into_tensor(whole.view(-1), whole[rank] if rank else whole[rank].clone())
    summed = data(rank, size, 1000)
    shard = summed[rank] if rank else torch.empty(1000)
    dist.reduce_scatter_tensor(shard, summed.view(-1))
    listed = blocks(rank, size, [100_000])
    dist.all_gather(listed, listed[rank])
    return whole, shard, listed


@case(**BOTH)
def coalesced(rank, size, async_op):
    tensors = [data(rank, *shape) for shape in SHAPES]
    gathered = [[torch.empty(shape) for shape in SHAPES] for _ in range(size)]
    call(dist.all_gather_coalesced, gathered, tensors, async_op=async_op)
    call(dist.all_reduce_coalesced, tensors, async_op=async_op)
    return tensors, gathered


@case(**BOTH)
def tied(rank, size, async_op):
    tensor = data(rank, 3, 4)
    call(dist.all_reduce_coalesced, [tensor, tensor[1], tensor], async_op=async_op)
    return tensor


@case(**BOTH)
def coalescing_manager(rank, size, async_op):
    shards = [data(rank, length) for length in (3, 50)]
    wholes = [torch.empty(size * len(shard)) for shard in shards]
    for step in [
        lambda shard, _: dist.all_reduce(shard),
        lambda shard, whole: dist.all_gather_into_tensor(whole, shard),
        lambda shard, whole: dist.reduce_scatter_tensor(shard, whole),
    ]:
        with dist._coalescing_manager(async_ops=async_op) as manager:
            for pair in zip(shards, wholes, strict=True):
                step(*pair)
        manager.wait()
    return shards, wholes


@case()
def barriers(rank, size):
    work = dist.all_reduce(tensor := data(rank, 100_000), async_op=True)
    dist.barrier()
    assert dist.barrier(async_op=True).wait() and work.is_completed()
    return tensor


@case()
def monitored_barrier(rank, size):
    return dist.monitored_barrier(wait_all_ranks=True)


@case(dtype=[torch.float32, torch.int64], dense=[(), (3,)], **BOTH)
def sparse(rank, size, dtype, dense, async_op):
    """Rank 1 has no entry, and the others have one twice."""
    rows = torch.tensor([[rank, 4, 4]])[:, : 0 if rank == 1 else 3]
    values = data(rank, rows.numel(), *dense, dtype=dtype) + 1
    tensor = torch.sparse_coo_tensor(rows, values, (5, *dense), check_invariants=True)
    call(dist.all_reduce, tensor, async_op=async_op)
    return tensor.is_coalesced(), tensor.indices(), tensor.values()


@case(kind=["numpy", "tuple"])
def splits_of_other_types(rank, size, kind):
    splits = {"numpy": numpy.array, "tuple": tuple}[kind]([2] * size)
    dist.all_to_all_single(output := torch.empty(2 * size), data(rank, 2 * size), splits, splits)
    return output


@case()
def into_a_given_output(rank, size):
    """The compiler emits this operator, which reaches the group from C++."""
    operators = torch.ops._c10d_functional
    output = torch.empty(3 * size)
    name = dist.group.WORLD.group_name
    operators.all_gather_into_tensor_out(data(rank, 3), size, name, out=output)
    return operators.wait_tensor(output)


@case()
def the_groups_backend(rank, size):
    group = dist.new_group(timeout=timedelta(seconds=77))
    backend = group._get_backend(torch.device("cpu"))
    backend.allreduce(tensor := data(rank, 3), ReduceOp.MAX).wait()
    backend.broadcast(tensor.mul_(rank), 2).wait()
    before = backend.options._timeout
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=88), group)
    return tensor, before, backend.options._timeout


@case()
def sharded_tensor_without_a_local_shard(rank, size):
    from torch.distributed._shard import sharded_tensor, sharding_spec

    tensor = sharded_tensor.ones(sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu"]), 4)
    return len(tensor.local_shards()), tensor.device, tensor.to(torch.float64).dtype


if torch.__version__ >= "2.16":

    @case()
    def split_group(rank, size):
        group = dist.split_group(split_ranks=[[0, 2], [1]])
        dist.all_reduce(tensor := data(rank, 5), group=group)
        return tensor, dist.get_process_group_ranks(group), dist.get_rank(group)


@case()
def futures(rank, size):
    summed = dist.all_reduce(data(rank, 10), async_op=True).get_future()
    sent = dist.broadcast(data(rank, 10), 1, async_op=True).get_future()
    gathered = dist.all_gather(blocks(9, size, [3]), data(rank, 3), async_op=True).get_future()
    doubled = summed.then(lambda future: future.value()[0] * 2)
    results = torch.futures.wait_all([doubled, sent, gathered])

    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()

    return results, dist.all_reduce(data(rank, 4), async_op=True).get_future().then(again).wait()


@case()
def methods_of_the_group(rank, size):
    group = dist.group.WORLD
    first, second = data(rank, 4), data(rank, 5)
    group.allreduce([first]).wait()
    group.allreduce(first, ReduceOp.MAX).wait()
    group.broadcast(second, 1).wait()
    group.allgather(gathered := blocks(9, size, [4]), first).wait()
    group.allreduce(first, op=ReduceOp.PRODUCT).wait()
    group.broadcast(second.mul_(rank), root=2).wait()
    group.reduce(third := data(rank, 6), 1, ReduceOp.MIN).wait()
    group.broadcast(third, 1).wait()
    fourth = data(rank, 4)
    if torch.__version__ >= "2.13":
        group.barrier(timeout=dist.default_pg_timeout).wait()
        group.allreduce(first, ReduceOp(ReduceOp.MIN), dist.default_pg_timeout).wait()
        group.gather(gathered if rank == 1 else [], first + rank, root=1).wait()
        group.scatter(fourth, gathered if rank == 1 else [], 1).wait()
    first = torch.cat([first, third, fourth])
    return first, second, gathered, group.rank(), group.size(), group.group_name, group.group_desc


@case()
def objects(rank, size):
    own = {"rank": rank, "text": "é" * 1000 * rank, "tensor": data(rank, 3)}
    everyone = [None] * size
    at_root = [None] * size if rank == 1 else None
    scattered = [None]
    dist.all_gather_object(everyone, own)
    dist.gather_object(own, at_root, 1)
    dist.scatter_object_list(scattered, everyone[::-1] if rank == 2 else None, 2)
    dist.broadcast_object_list(told := [own, rank], 1)
    posted = [own]
    source = None
    if rank == 0:
        dist.send_object_list(posted, 1)
    elif rank == 1:
        source = dist.recv_object_list(posted, 0)
    return everyone, at_root, scattered, told, posted, source


# Gloo cannot receive an empty tensor from any source, and then hangs.
@case(shape=SHAPES[1:])
def send_and_recv(rank, size, shape):
    tensor = data(rank, *shape)
    sources = []
    for source in [rank - 1, None]:
        if rank > 0:
            sources.append(dist.recv(tensor, source, tag=7))
        if rank < size - 1:
            dist.send(tensor + 1, rank + 1, tag=7)
    return tensor, sources


@case(shape=SHAPES, batched=[False, True])
def ring(rank, size, shape, batched):
    sent, received = blocks(rank, 2, shape), blocks(9, 2, shape)
    transfers = [(dist.isend, sent[tag], (rank + 1) % size, None, tag) for tag in (0, 1)]
    transfers += [(dist.irecv, received[tag], (rank - 1) % size, None, tag) for tag in (1, 0)]
    if batched:
        works = dist.batch_isend_irecv([dist.P2POp(*transfer) for transfer in transfers])
    else:
        works = [function(*arguments) for function, *arguments in transfers]
    assert all(work.wait() for work in works)
    return received


@case()
def new_groups(rank, size):
    results = []
    for ranks in [[0, 2], [1], [0, 2], [2, 1, 0]]:
        group = dist.new_group(ranks)
        if rank in ranks:
            dist.all_reduce(tensor := data(rank, 5), group=group)
            dist.broadcast(other := data(rank, 5), max(ranks), group=group)
            results.append((tensor, other, dist.get_rank(group), dist.get_world_size(group)))
            dist.barrier(group)
            dist.destroy_process_group(group)
    return results


@case()
def device_mesh(rank, size):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (1, size), mesh_dim_names=("outer", "inner"))
    left = distribute_tensor(data(rank, 4, 7), mesh, [Replicate(), Shard(1)])
    right = distribute_tensor(data(rank, 7, 5), mesh, [Replicate(), Shard(0)])
    product = (left @ right).redistribute(mesh, [Replicate(), Shard(0)])
    dist.all_reduce(tensor := data(rank, 3), group=mesh.get_group("inner"))
    return product.to_local().clone(), product.full_tensor().clone(), tensor


@case()
def functional_collectives(rank, size):
    world = dist.group.WORLD
    tensor = data(rank, 2 * size, 3)
    results = [
        functional.all_reduce(tensor, "sum", world),
        functional.broadcast(tensor, 1, world),
        functional.all_gather_tensor(tensor, 1, world),
        functional.reduce_scatter_tensor(
            tensor, "sum" if GLOO_ONLY_SUMS_SHARDS else "max", 0, world
        ),
        functional.all_to_all_single(tensor, None, None, world),
        *functional.all_reduce_coalesced([tensor, tensor[0]], "sum", world),
        *functional.all_gather_into_tensor_coalesced([tensor, tensor[0]], world),
    ]
    return [result.tolist() for result in results]


@case()
def checkpoint(rank, size):
    import torch.distributed.checkpoint as checkpoint

    checkpoint.async_save({f"of-{rank}": data(rank, 5)}, checkpoint_id="saved").result()
    checkpoint.load(loaded := {"of-1": torch.empty(5)}, checkpoint_id="saved")
    return loaded

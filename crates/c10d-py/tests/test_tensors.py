"""Tensors and arguments on which Gloo fails or is wrong, against what they should give."""

import gc
import mmap
import resource
import time
import weakref
from pathlib import Path

import c10d_rs
import jobs
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from jobs import data


def unusual_layouts(values):
    """Tensors that equal `values`, which is a matrix, and are not plain."""
    yield values.t().contiguous().t()
    yield torch.stack([values, values], 2)[:, :, 1]
    yield torch.complex(values, -values).conj().imag
    yield torch.complex(-values, values).conj().imag.contiguous().neg()
    yield values.neg()._neg_view()
    yield torch.nn.Parameter(values.t().contiguous().t())
    yield values.clone().requires_grad_()
    misaligned = torch.frombuffer(bytearray(values.nbytes + 1), dtype=values.dtype, offset=1)
    yield misaligned.view_as(values).copy_(values)
    yield functional.AsyncCollectiveTensor(values.clone())
    with torch.inference_mode():
        inferred = values.t().contiguous().t()
    yield inferred


def odd_tensors(rank, size):
    own, other = data(rank, 4, 6), data(1 - rank, 4, 6)
    both = [data(it, 4, 6) for it in range(size)]
    mine = slice(2 * rank, 2 * rank + 2)
    for index in range(len(list(unusual_layouts(own)))):

        def odd(values, index=index):
            # Rank 1 stays plain, so that memory in the wrong order would show.
            return values.clone() if rank else list(unusual_layouts(values))[index]

        dist.all_reduce(tensor := odd(own))
        assert torch.equal(tensor, own + other), index
        dist.broadcast(tensor := odd(own), 1, async_op=True).wait()
        assert torch.equal(tensor, both[1]), index
        dist.all_gather(outputs := [odd(own), odd(own)], odd(own))
        assert all(map(torch.equal, outputs, both)), index
        dist.all_to_all_single(tensor := odd(own), odd(own))
        assert torch.equal(tensor, torch.cat([it[mine] for it in both])), index
        works = [dist.isend(odd(own), 1 - rank), dist.irecv(tensor := odd(own), 1 - rank)]
        assert all(work.wait() for work in works) and torch.equal(tensor, other), index

    dist.all_reduce(tensor := own.clone().t(), async_op=True)
    dist.barrier()
    assert torch.equal(tensor, (own + other).t())

    dist.all_reduce(tensor := own[:1].clone().expand(3, 6))
    assert torch.equal(tensor, (own + other)[:1].expand(3, 6))
    with pytest.raises(ValueError, match="expanded"):
        dist.all_gather_into_tensor(torch.zeros(1).expand(2), torch.tensor([1.0 + rank]))

    dist.reduce(tensor := torch.complex(own, own + 1).conj(), 0)
    assert rank or torch.equal(tensor, torch.complex(own + other, -(own + other + 2)))
    dist.broadcast(flags := torch.tensor([0, 7], dtype=torch.uint8).view(torch.bool), 0)
    assert flags.view(torch.uint8).tolist() == [0, 7]


def test_any_dense_tensor_gives_the_right_result():
    jobs.run(odd_tensors)


def unawaited(rank, size):
    own = data(0, 4, 6)
    for first, second in [(torch.t, torch.t), (torch.t, torch.detach), (torch.detach, torch.t)]:
        tensor = own.clone()
        if rank:
            # So that rank 0's first call is still running when it makes the second.
            time.sleep(0.05)
        dist.all_reduce(first(tensor), async_op=True)
        dist.all_reduce(second(tensor), async_op=True).wait()
        dist.barrier()
        assert torch.equal(tensor, 4 * own)


def test_a_call_sees_the_results_of_queued_ones():
    jobs.run(unawaited)


def overlapping(rank, size):
    length = 300_000
    both = [data(it, 2 * length) for it in range(size)]
    dist.all_to_all_single(tensor := both[rank].clone(), tensor)
    assert torch.equal(tensor, torch.cat([it.chunk(2)[rank] for it in both]))
    tensor = both[rank].clone()
    dist.all_gather_into_tensor(tensor, tensor[5 : 5 + length])
    assert torch.equal(tensor, torch.cat([it[5 : 5 + length] for it in both]))
    tensor = both[rank].clone()
    dist.reduce_scatter(tensor[5 : 5 + length], list(tensor.chunk(2)))
    assert torch.equal(tensor[5 : 5 + length], sum(both).chunk(2)[rank])


def test_an_output_may_overlap_its_input():
    jobs.run(overlapping)


def uneven(rank, size):
    lengths = [300_000, 0, 7]
    outputs = [torch.empty(length) for length in lengths]
    dist.all_gather(outputs, data(rank, lengths[rank]))
    assert all(torch.equal(outputs[it], data(it, lengths[it])) for it in range(size))
    dist.reduce_scatter(outputs[rank], [data(rank, length) for length in lengths])
    assert torch.equal(outputs[rank], sum(data(it, lengths[rank]) for it in range(size)))
    outputs = [torch.empty(3 * peer + rank) for peer in range(size)]
    dist.all_to_all(outputs, [data(rank, 3 * rank + peer) for peer in range(size)])
    assert all(torch.equal(outputs[it], data(it, 3 * it + rank)) for it in range(size))
    parts = [torch.empty(length) for length in lengths] if rank == 1 else None
    dist.gather(data(rank, lengths[rank]), parts, 1)
    dist.scatter(back := torch.empty(lengths[rank]), parts, 1)
    assert torch.equal(back, data(rank, lengths[rank]))


def test_the_tensors_of_a_list_may_differ_in_length():
    jobs.run(uneven, 3)


def one_call(rank, size):
    """The lengths lie on both sides of the piece that the call itself carries."""
    piece = (1 << 20) // size // 4

    def length(sender, receiver):
        return [0, piece - 1, piece, piece + 1, 3 * piece][(2 * sender + receiver) % 5]

    inputs = [data(rank, length(rank, peer), salt=peer) for peer in range(size)]
    outputs = [torch.empty(length(peer, rank)) for peer in range(size)]
    dist.all_to_all(outputs, inputs)
    jobs.meet("exchanged", rank, size)
    for peer, output in enumerate(outputs):
        assert torch.equal(output, data(peer, length(peer, rank), salt=rank))
    # An error gives the number of its call.
    with pytest.raises(dist.DistBackendError, match="of call 2:"):
        dist.all_reduce(torch.ones(1 + rank))
    jobs.meet("failed", rank, size)


def test_all_to_all_on_lists_is_one_call():
    jobs.run(one_call, 3)


def read_only(rank, size):
    Path(f"weights-{rank}").write_bytes(bytes(range(12)))
    with open(f"weights-{rank}") as file, pytest.warns(match="not writable"):
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapped = torch.frombuffer(mapping, dtype=torch.uint8).view(3, 4)
    for fixed in [mapped, mapped.t()]:
        tensor = torch.zeros_like(fixed) if rank else fixed
        dist.broadcast(tensor, 0)
        assert torch.equal(tensor, fixed)
        dist.reduce(tensor, 1)
        assert torch.equal(tensor, fixed * (1 + rank))


def test_a_tensor_that_a_call_only_reads_may_be_read_only():
    jobs.run(read_only)


def flags(rank, size):
    dist.all_reduce(tensor := torch.tensor([False, rank == 1, True]), dist.ReduceOp.AVG)
    return tensor.tolist()


def test_the_average_of_flags_is_true_if_any_is():
    assert jobs.run(flags) == [[False, True, True]] * 2


def shared(rank, size):
    def mapped():
        return Path("/proc/self/maps").read_text().count("memfd:")

    before = mapped()
    assert c10d_rs.empty(0, 3).shape == (0, 3)
    tensor = c10d_rs.empty((3, 1 << 18), dtype=torch.int32)
    assert (tensor.shape, tensor.dtype, mapped()) == ((3, 1 << 18), torch.int32, before + 1)
    view = tensor.fill_(rank + 1)[1:]
    del tensor
    dist.all_reduce(view)
    # It has mapped the other rank's too.
    assert view.eq(3).all() and mapped() == before + 2
    dist.barrier()
    del view
    assert mapped() <= before + 1


def test_peers_reach_a_shared_tensor_directly_and_it_is_freed_with_its_last_view():
    jobs.run(shared)


def refusals(rank, size):
    tensor, freed = torch.ones(4), torch.ones(4)
    freed.untyped_storage().resize_(0)
    narrow = [torch.ones(8).to(torch.float8_e5m2), tensor.to(torch.float8_e4m3fn)]
    for async_op in [False, True]:
        for call, arguments, kind, text in [
            (
                dist.all_reduce,
                [tensor.to_sparse(), dist.ReduceOp.MAX],
                NotImplementedError,
                "summed",
            ),
            (dist.all_reduce, [tensor.to(torch.float8_e5m2)], NotImplementedError, "dtype"),
            (dist.all_reduce, [tensor, dist._make_nccl_premul_sum(2.0)], RuntimeError, "PREMUL"),
            (dist.all_reduce, [tensor, dist.ReduceOp.BOR], ValueError, "no meaning"),
            (dist.broadcast, [tensor.to_sparse(), 0], NotImplementedError, "(?i)sparse"),
            (dist.all_gather_into_tensor, narrow, ValueError, "one dtype"),
            (dist.all_reduce, [freed], ValueError, "freed"),
            (dist.broadcast, [tensor, 2], ValueError, "root 2"),
            (dist.all_gather, [[tensor], tensor], ValueError, "needs 2 output"),
            (dist.all_gather_into_tensor, [torch.ones(7), tensor], ValueError, "7 elements"),
            (dist.reduce_scatter_tensor, [tensor, torch.ones(8).int()], ValueError, "one dtype"),
            (dist.all_to_all_single, [torch.ones(3), torch.ones(3)], ValueError, "do not split"),
        ]:
            with pytest.raises(kind, match=text):
                call(*arguments, async_op=async_op)
    with pytest.raises(ValueError, match="tag"):
        dist.isend(tensor, 1 - rank, tag=-1)
    with pytest.raises(ValueError, match="peer 5"):
        dist.irecv(tensor, 5)
    dist.all_reduce(tensor)
    assert tensor.tolist() == [2] * 4


def test_what_cannot_work_is_refused_at_once_and_harms_nothing():
    jobs.run(refusals)


def large(rank, size):
    whole, shard = torch.ones(size, 16 << 20), torch.ones(16 << 20)
    others = torch.ones_like(whole)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    dist.all_reduce(shard)
    dist.all_gather_into_tensor(whole.view(-1), whole[rank])
    dist.all_gather(list(whole), shard)
    dist.reduce_scatter(shard, list(whole), async_op=True).wait()
    dist.all_to_all(list(others), list(whole))
    dist.gather(shard, None if rank else list(whole))
    if rank:
        dist.recv(shard, 0)
    else:
        dist.send(shard, 1)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10


def test_contiguous_tensors_are_not_copied():
    """A copy of one tensor would take 64 MiB."""
    assert max(jobs.run(large)) < 32


def lifetimes(rank, size):
    gc.disable()
    if rank:
        jobs.await_file("dropped")
    tensor = torch.ones(1 << 20)
    storage = weakref.ref(tensor.untyped_storage())
    address = tensor.untyped_storage().data_ptr()
    dist.all_reduce(tensor, async_op=True)
    tensor.set_(torch.zeros(1))
    if not rank:
        assert storage().data_ptr() == address
        open("dropped", "w").close()
    dist.barrier()
    assert storage() is None

    tensor = torch.ones(4)
    storage = weakref.ref(tensor.untyped_storage())
    dist.all_reduce(tensor, async_op=True).get_future().wait()
    del tensor
    # Once the next future is complete, the completer's thread has dropped the one before it.
    dist.barrier(async_op=True).get_future().then(lambda _: None).wait()
    while storage() is not None:
        dist.group.WORLD._get_sequence_number_for_group()

    tensor = torch.ones(4)
    storage = weakref.ref(tensor.untyped_storage())
    kept = dist.all_reduce(tensor, async_op=True).get_future().then(lambda _: 5)
    del tensor
    while storage() is not None:
        assert kept.wait() == 5
        dist.group.WORLD._get_sequence_number_for_group()


def test_memory_lives_as_long_as_its_call_and_no_longer():
    jobs.run(lifetimes)

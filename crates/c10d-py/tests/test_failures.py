"""The diagnosis, as it reaches Python."""

import itertools
import os
import signal
import time
from datetime import timedelta
from functools import partial

import jobs
import pytest
import torch
import torch.distributed as dist

SOON = timedelta(milliseconds=300)
WAYS = {
    "blocking": dist.all_reduce,
    "work": lambda tensor: dist.all_reduce(tensor, async_op=True).wait(),
    "future": lambda tensor: dist.all_reduce(tensor, async_op=True).get_future().wait(),
    "callback": lambda tensor: (
        dist.all_reduce(tensor, async_op=True).get_future().then(lambda it: it.value()).wait()
    ),
    "list": lambda tensor: dist.all_gather([tensor.clone() for _ in range(3)], tensor),
}


def fails(text):
    return pytest.raises(dist.DistBackendError, match=text)


def mismatch(way, rank, size):
    with fails("rank 2"):
        WAYS[way](torch.ones(5 if rank == 2 else 4))
    with fails("rank 2"):
        dist.barrier()
    jobs.meet("failed", rank, size)


def death(way, rank, size):
    if rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    with fails("rank 2 "):
        WAYS[way](torch.ones(4))


@pytest.mark.parametrize("way", WAYS)
def test_a_mismatch_names_the_rank(way):
    jobs.run(partial(mismatch, way), 3)


@pytest.mark.parametrize("way", WAYS)
def test_a_death_names_the_rank(way):
    jobs.run(partial(death, way), 3, victims=[2])


def whole_windows(rank, size):
    tensor = torch.ones((1 + rank) << 17)
    with fails("rank [01]"):
        dist.all_gather([tensor.clone(), tensor.clone()], tensor)
    jobs.meet("failed", rank, size)


def test_lists_that_differ_by_whole_windows_are_a_mismatch_on_both_ranks():
    jobs.run(whole_windows)


def narrow_types(rank, size):
    dtypes = [torch.uint8, torch.int8, torch.bool, torch.float8_e5m2, torch.float8_e8m0fnu]
    dtypes += [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.uint4, torch.int4]
    for pair in itertools.pairwise(dtypes):
        group = dist.new_group()
        tensor = torch.zeros(4, dtype=torch.uint8).view(pair[rank])
        with fails("dtype"):
            dist.all_gather_into_tensor(tensor, tensor[:2], group)
        jobs.meet(str(pair[0]), rank, size)


def test_types_of_one_byte_are_told_apart():
    jobs.run(narrow_types)


def wrong_block(rank, size):
    parts = None if rank else [torch.ones(2), torch.ones(3)]
    with fails("rank [01]"):
        dist.scatter(torch.empty(2), parts)
        dist.barrier()
    jobs.meet("failed", rank, size)


def test_a_block_of_another_length_than_the_root_has_is_a_mismatch():
    jobs.run(wrong_block)


def shapes(rank, size):
    tensor = torch.ones(2, 3)
    for _ in range(5):
        work = dist.all_reduce(tensor, async_op=True)
        time.sleep(0.01 * rank)
    assert work.wait() and tensor.eq(32).all()
    dist.all_gather([torch.ones(1), torch.ones(2)], torch.ones(1 + rank))
    with pytest.raises(RuntimeError, match="(?s)mismatch.*3, 2"):
        dist.all_reduce(tensor.view(3, 2) if rank else tensor)


def with_detail(backend, rank, size):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    jobs.init(backend, rank, size)
    shapes(rank, size)


@pytest.mark.parametrize("backend", jobs.ALONE_AND_MIXED)
def test_the_debug_level_detail_compares_shapes(backend):
    jobs.run(partial(with_detail, backend), backend=None)


def death_in_training(rank, size):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    loss = model(torch.ones(1, 2)).sum()
    jobs.meet("forward", rank, size)
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with fails("rank 1 "):
        loss.backward()


def test_a_death_under_ddp_names_the_rank():
    jobs.run(death_in_training, victims=[1])


def within(timeout):
    options = dist.BarrierOptions()
    options.timeout = timeout
    return options


def lateness(rank, size):
    groups = [dist.new_group() for _ in range(4)]
    if rank != 1:
        with fails("rank 1"):
            groups[0].barrier(within(SOON)).wait()
        with fails("rank 1"):
            groups[1].monitored_barrier(SOON)
        groups[2].set_timeout(SOON)
        with fails("rank 1"):
            dist.all_reduce(torch.ones(1), group=groups[2], async_op=True).wait()
        groups[3].set_timeout(SOON)
        with fails("rank 1.* raise the group's timeout$"):
            dist.recv(torch.ones(1), 1, groups[3])
    jobs.meet("failed", rank, size)
    dist.barrier()


def test_a_timeout_names_the_rank_and_spares_other_groups():
    jobs.run(lateness, 3)


def early_receive(rank, size):
    group = dist.new_group()
    group.set_timeout(SOON)
    if rank == 0:
        work = dist.irecv(tensor := torch.zeros(1), 1, group)
        time.sleep(3 * SOON.total_seconds())
        assert not work.is_completed()
        jobs.meet("stood", rank, size)
        while not work.is_completed():
            time.sleep(0.001)
        assert work.wait() and tensor.item() == 1
    else:
        jobs.meet("stood", rank, size)
        group.set_timeout(dist.default_pg_timeout)
        dist.send(torch.ones(1), 0, group)


def test_the_deadline_of_a_receive_counts_from_the_wait():
    jobs.run(early_receive)


def absence(rank, size):
    with fails("rank 1"):
        dist.init_process_group("c10d_rs", None, SOON, 2, 0, dist.HashStore())


def test_a_timeout_in_init_names_the_rank():
    jobs.run(absence, 1, backend=None)


def unnoticed(rank, size):
    dist.all_reduce(torch.ones(1 + rank), async_op=True)
    with pytest.warns(match="failed unnoticed.*rank"):
        dist.destroy_process_group()


def test_a_failure_that_nobody_waited_for_is_a_warning_at_the_end():
    jobs.run(unnoticed)

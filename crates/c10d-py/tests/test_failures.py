"""The diagnosis, as it reaches Python."""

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


def lateness(rank, size):
    groups = [dist.new_group() for _ in range(4)]
    if rank != 1:
        with fails("rank 1"):
            dist.barrier(groups[0], timeout=SOON)
        with fails("rank 1"):
            groups[1].monitored_barrier(SOON)
        groups[2].set_timeout(SOON)
        with fails("rank 1"):
            dist.all_reduce(torch.ones(1), group=groups[2], async_op=True).wait()
        groups[3].set_timeout(SOON)
        with fails("rank 1"):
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

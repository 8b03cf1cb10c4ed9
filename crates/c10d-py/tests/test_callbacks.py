"""The calls that futures' callbacks make, and DDP's hooks, which are built of them."""

import queue
import random
import sys
import threading
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

import jobs
import pytest
import torch
import torch.distributed as dist
from comparing import assert_same
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power


def total(value, group=None):
    return dist.all_reduce(torch.tensor([value]), group=group, async_op=True).get_future()


def chains(rank, size):
    """All calls look alike, so only their values show a wrong pairing."""
    pause = random.Random(rank)

    def dawdle():
        time.sleep(pause.choice([0, 0, 0.002]))

    def again(future):
        dawdle()
        return total(future.value()[0].item() + 1).wait()

    futures = []
    for index in range(60):
        future, between = total(1000 * index), total(index)
        for _ in range(2):
            dawdle()
            future = future.then(again)
        futures.append(future)
        assert index % 5 or between.wait()[0].item() == 2 * index
        if index % 7 == 0:
            dist.all_reduce(tensor := torch.tensor([-index]))
            assert tensor.item() == -2 * index
    assert [it.wait()[0].item() for it in futures] == [8000 * it + 6 for it in range(60)]


@pytest.mark.parametrize("backend", jobs.ALONE_AND_MIXED)
def test_the_calls_of_callbacks_pair_up_whatever_the_timing(backend):
    jobs.run(chains, backend=backend)


def crossed(rank, size):
    if rank == 1:
        jobs.await_file("chained")
    first = dist.barrier(async_op=True).get_future()
    second = dist.barrier(async_op=True).get_future().then(lambda _: rank)
    both = first.then(lambda _: second.wait())
    Path("chained").touch()
    while not both.done():
        time.sleep(0.001)
    return both.value()


def test_a_callback_may_wait_for_a_future_that_is_older_than_it():
    assert jobs.run(crossed) == [0, 1]


def attach(rank, callback, group=None):
    """Attaches a callback to a future that is not done yet, on rank 0."""
    if rank == 1:
        jobs.await_file("attached")
    future = dist.barrier(group, async_op=True).get_future()
    if rank == 0:
        future = future.then(callback)
        Path("attached").touch()
    return future


def waiting_for_later_work(rank, size, as_future):
    later = queue.SimpleQueue()

    def callback(_):
        waited = later.get().wait()
        assert (waited[0] if as_future else tensor).item() == 2
        with pytest.raises(RuntimeError, match="no fixed order"):
            dist.barrier()

    future = attach(rank, callback)
    # This callback stands between the two, so it must run while the first waits.
    between = total(3).then(lambda _: total(4).wait())
    work = dist.all_reduce(tensor := torch.tensor([1]), async_op=True)
    later.put(work.get_future() if as_future else work)
    future.wait()
    assert between.wait()[0].item() == 8
    dist.barrier()


@pytest.mark.parametrize("as_future", [False, True])
def test_a_callback_that_waits_for_later_work_gives_up_its_place(as_future):
    jobs.run(partial(waiting_for_later_work, as_future=as_future))


def two_groups(rank, size):
    first, second = dist.new_group(), dist.new_group()

    def via(group):
        return lambda future: total(future.value()[0].item(), group).wait()

    def there_and_back(future):
        return total(future.value()[0].item(), second).then(via(first)).wait()

    for _ in range(10):
        time.sleep(0.005 * rank)
        assert total(1, first).then(there_and_back).wait()[0].item() == 8


def test_callbacks_may_call_on_each_others_groups():
    jobs.run(two_groups)


def crossing(rank, size):
    """Each callback waits for work behind the other. Ranks 0 and 1 begin at opposite ends."""
    first, second = dist.new_group(), dist.new_group()

    def via(group, is_late):
        def callback(future):
            time.sleep(0.2 * is_late)
            return total(future.value()[0].item(), group).wait()

        return callback

    # No future completes before the last rank has come.
    if rank == 2:
        jobs.await_file("attached-0")
        jobs.await_file("attached-1")
    one, other = total(1, first), total(10, second)
    crossed = [one.then(via(second, rank == 0)), other.then(via(first, rank == 1))]
    Path(f"attached-{rank}").touch()
    assert [it.wait()[0].item() for it in crossed] == [9, 90]


def test_callbacks_that_wait_for_each_other_all_give_up_their_places():
    jobs.run(crossing, size=3)


def apart(rank, size):
    def leave(_):
        sys.exit()

    if rank == 1:
        jobs.await_file("attached")
    left = total(1).then(leave) if rank == 0 else total(1)
    future = total(1)
    for _ in range(1200):
        future = future.then(lambda _: torch.is_grad_enabled())
    Path("attached").touch()
    with torch.no_grad():
        assert future.wait() and left.done()


def test_a_callback_inherits_nothing_from_a_waiter_or_an_earlier_callback():
    jobs.run(apart)


def stuck(rank, size):
    group, release = dist.new_group(), threading.Event()
    if rank == 0:
        group.set_timeout(timedelta(seconds=1))
    future = attach(rank, lambda _: release.wait(), group)
    with pytest.raises(dist.DistBackendError, match="rank 0.*callback has held up later calls"):
        dist.barrier(group)
    release.set()
    future.wait()


def test_a_callback_that_never_ends_fails_the_group_at_its_timeout():
    jobs.run(stuck)


def gradients(add_hook, rank, steps=4):
    torch.manual_seed(0)
    layers = [nn.Embedding(9, 32, sparse=add_hook is None), *(nn.Linear(32, 32) for _ in range(5))]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers), bucket_cap_mb=0.003)
    if add_hook is not None:
        add_hook(model)
    torch.manual_seed(1 + rank)
    history = []
    for _ in range(steps):
        model.zero_grad()
        model(torch.randint(9, (6,))).square().mean().backward()
        history.append(torch.cat([it.grad.to_dense().flatten() for it in model.parameters()]))
    return history


def built_in(rank, size):
    kinds = [dist.BuiltinCommHookType.ALLREDUCE, dist.BuiltinCommHookType.FP16_COMPRESS]
    hooks = [
        partial(
            nn.parallel.DistributedDataParallel._register_builtin_comm_hook, comm_hook_type=kind
        )
        for kind in kinds
    ]
    return [gradients(hook, rank) for hook in [None, *hooks]]


def test_sparse_gradients_and_the_hooks_in_cpp_give_what_they_give_on_gloo():
    assert_same(jobs.run(built_in), jobs.run(built_in, backend="gloo"))


def power_sgd(rank, size):
    def add(hook, model):
        model.register_comm_hook(power.PowerSGDState(None, 1, start_powerSGD_iter=2), hook)

    hooks = [power.powerSGD_hook, default_hooks.fp16_compress_wrapper(power.powerSGD_hook)]
    return [gradients(partial(add, hook), rank, steps=25) for hook in hooks]


@pytest.mark.parametrize("backend", jobs.ALONE_AND_MIXED)
def test_replicas_stay_identical_under_power_sgd(backend):
    assert_same(*jobs.run(power_sgd, backend=backend))


def failing_hook(rank, size):
    def hook(_, bucket):
        return total(1).then(lambda _: 1 / 0)

    with pytest.raises(ZeroDivisionError):
        gradients(lambda model: model.register_comm_hook(None, hook), rank)


def test_the_error_of_a_hooks_callback_comes_out_of_the_backward_pass():
    jobs.run(failing_hook)

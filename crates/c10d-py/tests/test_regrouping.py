"""Going on with other ranks, by PyTorch's own calls."""

import os
import signal
from datetime import timedelta
from functools import partial
from pathlib import Path

import c10d_rs
import jobs
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

can_shrink = pytest.mark.skipif(
    not hasattr(dist.distributed_c10d, "shrink_group"), reason="this PyTorch has no shrink_group"
)
can_reconfigure = pytest.mark.skipif(
    not hasattr(dist.distributed_c10d, "_reconfigure"), reason="this PyTorch cannot reconfigure"
)


def first_ranks(own):
    """Each member's first rank. It also checks the dispatcher's path and DDP."""
    gathered = torch.zeros(dist.get_world_size())
    dist.all_gather_into_tensor(gathered, torch.tensor([float(own)]))
    assert gathered[dist.get_rank()] == own
    total = torch.tensor([float(own)])
    with torch.profiler.profile() as profile:
        dist.all_reduce(total)
    assert total == gathered.sum()
    assert "c10d_rs:all_reduce" in [event.name for event in profile.events()]
    model = DistributedDataParallel(torch.nn.Linear(1, 1))
    model(torch.tensor([float(own)])).backward()
    torch.testing.assert_close(model.module.weight.grad[0, 0], gathered.mean())
    return gathered.int().tolist()


def shrink_after_a_death(backend, flags, rank, size):
    if backend == "gloo":
        c10d_rs.replace_gloo()
    # Rank 0 serves the store, and so takes it along.
    if rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        Path("port").write_text(str(store.port))
    jobs.meet("serving", rank, size)
    if rank != 0:
        store = dist.TCPStore("127.0.0.1", int(Path("port").read_text()))
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    jobs.meet("init", rank, size)
    if rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(dist.DistBackendError, match="rank 0 "):
        dist.barrier()
    group = dist.distributed_c10d.shrink_group([0], shrink_flags=flags)
    assert group is dist.group.WORLD
    assert dist.get_backend() == backend
    return first_ranks(rank)


@can_shrink
@pytest.mark.parametrize(("backend", "flags"), [("c10d_rs", 0), ("gloo", 1)])
def test_survivors_shrink_the_default_group_without_its_store(backend, flags):
    body = partial(shrink_after_a_death, backend, flags)
    assert jobs.run(body, 3, backend=None, victims=[0]) == [[1, 2]] * 2


def shrink_twice(rank, size):
    if rank == 1:
        return jobs.await_file("done")
    dist.distributed_c10d.shrink_group([1])
    seen = [first_ranks(rank)]
    if rank != 0:
        dist.distributed_c10d.shrink_group([0])
        pair = dist.new_group([0, 1])
        dist.barrier(pair)
        seen.append(first_ranks(rank))
        Path("done").touch()
    return seen


@can_shrink
def test_a_healthy_group_shrinks_twice():
    both = [[0, 2, 3], [2, 3]]
    assert jobs.run(shrink_twice, 4) == [both[:1], None, both, both]


def reconfigure(uuid, own, members, container):
    Path(f"handle-{uuid}-{own}").write_text(dist.distributed_c10d._get_reconfigure_handle())
    Path(f"has-handle-{uuid}-{own}").touch()
    for member in members:
        jobs.await_file(f"has-handle-{uuid}-{member}")
    handles = container(Path(f"handle-{uuid}-{member}").read_text() for member in members)
    dist.distributed_c10d._reconfigure(uuid, handles, timeout=timedelta(seconds=60)).wait()
    return first_ranks(own)


def lose_one_and_gain_one(backend, rank, size):
    if backend == "gloo":
        c10d_rs.replace_gloo()
    store = dist.FileStore("store")
    dist.init_process_group(backend, store=store, rank=rank, world_size=9, enable_reconfigure=True)
    assert dist.distributed_c10d._supports_reconfigure()
    with pytest.raises(ValueError, match="must include this rank's"):
        dist.distributed_c10d._reconfigure(0, ["c10d_rs:0:another"])
    with pytest.raises(ValueError, match="not a handle"):
        dist.distributed_c10d._reconfigure(0, ["gloo:0:1:1:"])
    if rank < 3:
        assert reconfigure(1, rank, [0, 1, 2], set) == [0, 1, 2]
        jobs.meet("first", rank, 3)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(dist.DistBackendError, match="rank 1 "):
            dist.barrier()
    return reconfigure(2, rank, [3, 2, 0], list)


@can_reconfigure
@pytest.mark.parametrize("backend", ["c10d_rs", "gloo"])
def test_a_group_is_reconfigured_without_a_dead_rank_and_with_a_new_one(backend):
    body = partial(lose_one_and_gain_one, backend)
    assert jobs.run(body, 4, backend=None, victims=[1]) == [[3, 2, 0]] * 3


def never_reconfigured(rank, size):
    store = dist.FileStore("store")
    dist.init_process_group(
        "c10d_rs", store=store, rank=rank, world_size=size, enable_reconfigure=True
    )
    return first_ranks(rank)


@can_reconfigure
def test_a_group_that_is_never_reconfigured_has_the_ranks_that_it_was_made_with():
    assert jobs.run(never_reconfigured, backend=None) == [[0, 1]] * 2

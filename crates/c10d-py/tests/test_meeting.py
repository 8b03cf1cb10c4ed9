"""Init through each kind of store, again and again, and beside other backends."""

import os
import threading
import time
from importlib.metadata import entry_points, version
from pathlib import Path

import c10d_rs
import jobs
import pytest
import torch
import torch.distributed as dist


def total(rank, group=None):
    dist.all_reduce(tensor := torch.tensor([rank + 1]), group=group)
    return tensor.item()


def again(rank, size):
    if rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        Path("port.new").write_text(str(store.port))
        os.rename("port.new", "port")
    else:
        jobs.await_file("port")
        store = dist.TCPStore("localhost", int(Path("port").read_text()))
    held = []
    for _ in range(10):
        dist.init_process_group("c10d_rs", store=store, rank=rank, world_size=size)
        group = dist.new_group()
        assert (total(rank), total(rank, group), dist.get_backend()) == (6, 6, "c10d_rs")
        dist.barrier(async_op=True).get_future().wait()
        dist.destroy_process_group()
        with pytest.raises(dist.DistBackendError, match="destroyed"):
            group.barrier()
        while threading.active_count() > 1:
            time.sleep(0.001)
        jobs.meet(f"round-{len(held)}", rank, size)
        held.append(Path("/proc/self/maps").read_text().count("memfd:"))
    assert held == [0] * 10


def test_destroying_frees_all_and_a_new_init_follows_on_the_same_store():
    jobs.run(again, 3, backend=None)


def beside(rank, size):
    other = "c10d_rs" if dist.get_backend() == "gloo" else "gloo"
    group = dist.new_group([0, 2], backend=other)
    assert rank == 1 or (total(rank, group), dist.get_backend(group)) == (4, other)
    assert total(rank) == 6


@pytest.mark.parametrize("backend", ["gloo", "c10d_rs"])
def test_a_group_of_either_backend_within_the_other(backend):
    jobs.run(beside, 3, backend=backend)


def test_the_backend_may_be_named_with_its_device():
    assert jobs.run(sum_of_ranks, backend="cpu:c10d_rs") == [3, 3]


def sum_of_ranks(rank, size):
    return total(rank)


def loading(rank, size):
    loader = torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork")
    dist.barrier(async_op=True).get_future().wait()
    return [total(item.item()) for item in loader]


def test_forked_data_loaders_leave_the_group_alone():
    assert jobs.run(loading) == [[2, 4, 6, 8]] * 2


def test_the_wheel_registers_its_entry_point_and_links_to_no_libtorch():
    (point,) = entry_points(group="torch.distributed.backends", name="c10d_rs")
    assert callable(point.load()) and c10d_rs.__version__ == version("c10d-rs")
    library = Path(c10d_rs._native.__file__)
    assert ".abi3." in library.name and b"libtorch" not in library.read_bytes()
    assert {"py.typed", "_native.pyi"} <= {path.name for path in library.parent.iterdir()}

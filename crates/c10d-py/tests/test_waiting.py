"""Overlap, signals, and the end of the interpreter."""

import ctypes
import os
import pickle
import signal
import subprocess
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


def overlap(rank, size):
    tensor = torch.ones(1 << 20)
    if rank == 1:
        jobs.await_file("started")
        dist.all_reduce(tensor)
        with open("pipe", "w") as pipe:
            return pipe.write("!")
    os.mkfifo("pipe")
    pipe = os.open("pipe", os.O_RDWR)
    work = dist.all_reduce(tensor, async_op=True)
    assert not work.is_completed() and not work.get_future().done()
    with pytest.raises(dist.DistBackendError, match="timed out"):
        work.wait(timedelta(milliseconds=20))
    Path("started").touch()
    # This keeps the GIL until the other rank has the sum.
    assert ctypes.PyDLL(None).read(pipe, ctypes.create_string_buffer(1), 1) == 1
    assert work.wait() and work.is_completed() and tensor.eq(2).all()


def test_queued_work_needs_neither_the_caller_nor_the_gil():
    jobs.run(overlap)


def released(rank, size):
    if rank == 0:
        threading.Timer(0.2, Path("ran").touch).start()
    else:
        jobs.await_file("ran")
    dist.all_reduce(tensor := torch.ones(1))
    return tensor.item()


def test_other_threads_run_during_a_wait():
    assert jobs.run(released) == [2, 2]


def signal_soon(number=signal.SIGINT):
    threading.Timer(0.3, os.kill, [os.getpid(), number]).start()


def behind_queued_work():
    dist.barrier(async_op=True)
    dist.barrier()


def closing():
    dist.barrier(async_op=True)
    dist.group.WORLD.shutdown()


# For each way to wait: its function, and whether an interrupt aborts the group.
WAITS = {
    "collective": (lambda: dist.all_reduce(torch.ones(1)), True),
    "behind queued work": (behind_queued_work, True),
    "new group": (dist.new_group, True),
    "closing": (closing, True),
    "work": (lambda: dist.barrier(async_op=True).wait(), False),
    "future": (lambda: dist.barrier(async_op=True).get_future().wait(), False),
    "callback": (lambda: dist.barrier(async_op=True).get_future().then(id).wait(), False),
    "receive": (lambda: dist.recv(torch.ones(1), 1), False),
    "backward": (None, False),
}


def interrupted(name, rank, size):
    wait, aborts = WAITS[name]
    if name == "backward":
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        wait = model(torch.ones(1, 2)).sum().backward
    if rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal_soon()
        with pytest.raises(KeyboardInterrupt):
            wait()
    jobs.meet("interrupted", rank, size)
    if not aborts:
        dist.group.WORLD.abort()
    elif rank == 1:
        with pytest.raises(dist.DistBackendError, match="rank 0.*KeyboardInterrupt"):
            dist.recv(torch.ones(1), 0)
    jobs.meet("told", rank, size)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("name", WAITS)
def test_ctrl_c_interrupts_every_kind_of_wait(name, transport):
    jobs.run(partial(interrupted, name), env={"C10D_TRANSPORT": transport})


def alone(rank, size):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal_soon()
    with pytest.raises(KeyboardInterrupt):
        dist.init_process_group("c10d_rs", store=dist.HashStore(), rank=0, world_size=2)


def test_ctrl_c_interrupts_init():
    jobs.run(alone, 1, backend=None)


def handlers(wait, rank, size):
    def note(*_):
        with pytest.raises(RuntimeError, match="signal handler"):
            dist.barrier()
        Path("handled").touch()

    def leave(*_):
        dist.destroy_process_group()
        sys.exit(3)

    if rank == 1:
        jobs.await_file("handled")
        dist.barrier()
        return jobs.await_file("left")
    signal.signal(signal.SIGUSR1, note)
    signal_soon(signal.SIGUSR1)
    dist.barrier()
    signal.signal(signal.SIGTERM, leave)
    signal_soon(signal.SIGTERM)
    with pytest.raises(SystemExit):
        WAITS[wait][0]()
    Path("left").touch()


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("wait", ["collective", "work"])
def test_a_handler_may_let_the_call_go_on_or_destroy_the_group(wait, transport):
    jobs.run(partial(handlers, wait), env={"C10D_TRANSPORT": transport})


PENDING = """
import atexit, ctypes
# This keeps the GIL until the interpreter ends, and so stops any thread that asks for it.
atexit.register(ctypes.PyDLL(None).usleep, 300_000)
import jobs, sys, threading, time, torch, torch.distributed as dist, c10d_rs
rank = int(sys.argv[1])
dist.init_process_group("c10d_rs", f"file://{sys.argv[2]}/store", rank=rank, world_size=2)
other, nested, blocked = (dist.new_group() for _ in range(3))
if rank == 1:
    jobs.await_file(f"{sys.argv[2]}/chained")
    dist.barrier(nested)
    dist.barrier(blocked)
    time.sleep(0.5)
    dist.all_reduce(tensor := torch.ones(1 << 20))
    print(tensor.sum().item(), flush=True)
    sys.stdin.read()
else:
    def future(group):
        return dist.barrier(group, async_op=True).get_future()

    future(nested).then(lambda _: future(nested).wait())
    future(blocked).then(lambda _: dist.barrier(blocked))
    open(f"{sys.argv[2]}/chained", "w").close()
    time.sleep(0.3)
    dist.irecv(torch.ones(5), 1).get_future()
    threading.Thread(target=dist.barrier, args=[other], daemon=True).start()
    dist.all_reduce(torch.ones(1 << 20), async_op=True)
    dist.barrier(async_op=True).get_future().then(print)
"""


def test_the_interpreter_exits_cleanly_with_work_pending(tmp_path):
    pipes = {name: subprocess.PIPE for name in ["stdin", "stdout", "stderr"]}
    command = [sys.executable, "-c", PENDING]
    options = {"text": True, "cwd": Path(__file__).parent, "env": os.environ | jobs.LOOPBACK}
    ranks = [subprocess.Popen([*command, rank, tmp_path], **options, **pipes) for rank in "01"]
    try:
        outputs = [rank.communicate(timeout=jobs.DEADLINE) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert outputs == [("", ""), ("2097152.0\n", "")]
    assert [rank.returncode for rank in ranks] == [0, 0]


def last_word(rank, size):
    """A rank is a `multiprocessing.Process`, which ends with no exit handler."""
    jobs.init("c10d_rs", rank, size)
    if rank == 0:
        threading.Timer(0.2, dist.send, [torch.tensor([7]), 1]).start()
        Path("pid").write_text(str(os.getpid()))
        jobs.meet("told", rank, size)
        Path("result-0").write_bytes(pickle.dumps(None))
        sys.exit()
    jobs.meet("told", rank, size)
    while Path("/proc", Path("pid").read_text()).exists():
        time.sleep(0.01)
    dist.recv(box := torch.tensor([0]), 0)
    return box.item()


def test_a_rank_whose_process_returns_has_left_and_not_died():
    assert jobs.run(last_word, backend=None) == [None, 7]

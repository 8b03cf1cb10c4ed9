"""Running a function on several processes."""

import faulthandler
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

# Forking from a process that has imported PyTorch saves seconds a rank.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "c10d_rs"])
DEADLINE = 180
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
ALONE_AND_MIXED = [
    "c10d_rs",
    pytest.param(
        "cpu:c10d_rs,cuda:gloo",
        marks=pytest.mark.skipif(
            torch.__version__ < "2.14", reason="a mixed group needs PyTorch 2.14"
        ),
    ),
]


def init(backend, rank, size):
    url = f"file://{Path.cwd()}/store"
    dist.init_process_group(backend, url, timedelta(seconds=60), size, rank)
    # Otherwise a fault in the test could fail a slower rank's init.
    meet("init", rank, size)


def _rank(body, rank, size, backend, directory, env):
    faulthandler.dump_traceback_later(DEADLINE - 5)
    os.environ.update(LOOPBACK | env)
    torch.set_num_threads(1)
    os.chdir(directory)
    try:
        if backend:
            init(backend, rank, size)
        Path(f"result-{rank}").write_bytes(pickle.dumps(body(rank, size)))
        if dist.is_initialized():
            dist.destroy_process_group()
    except BaseException:
        Path(f"failure-{rank}").write_text(f"rank {rank}: {traceback.format_exc()}")
        raise


def run(body, size=2, *, backend="c10d_rs", env=None, victims=()):
    """What `body(rank, size)` returns on each rank but the `victims`, which may end in any way."""
    with tempfile.TemporaryDirectory() as directory:
        arguments = [(body, rank, size, backend, directory, env or {}) for rank in range(size)]
        ranks = [CONTEXT.Process(target=_rank, args=it) for it in arguments]
        for process in ranks:
            process.start()
        survivors = {rank: ranks[rank] for rank in range(size) if rank not in victims}
        codes = _exit_codes(survivors)
        for process in ranks:
            process.kill()
            process.join()
        failures = "\n".join(path.read_text() for path in Path(directory).glob("failure-*"))
        assert set(codes.values()) == {0}, f"exit codes {codes}\n{failures}"
        return [pickle.loads(Path(directory, f"result-{it}").read_bytes()) for it in survivors]


def _exit_codes(ranks):
    """Waits until all have ended, one has failed, or the deadline has passed."""
    until = time.monotonic() + DEADLINE
    while True:
        codes = {rank: process.exitcode for rank, process in ranks.items()}
        running = [ranks[rank].sentinel for rank, code in codes.items() if code is None]
        if not running or any(codes.values()) or not wait(running, until - time.monotonic()):
            return codes


def await_file(name):
    while not Path(name).exists():
        time.sleep(0.005)


def meet(name, rank, size):
    """A barrier that bypasses the backend."""
    Path(f"{name}-{rank}").touch()
    for other in range(size):
        await_file(f"{name}-{other}")


def data(rank, *shape, dtype=torch.float32, salt=0):
    """Small whole numbers, whose sums and products are exact in every type and in any order."""
    generator = torch.Generator().manual_seed(1000 * salt + rank)
    values = torch.randint(0, 5, shape, generator=generator)
    if dtype.is_complex:
        return torch.complex(values.double(), values.double().flip(0)).to(dtype)
    return values.to(dtype)

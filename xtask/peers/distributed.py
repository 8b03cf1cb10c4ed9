"""`torch.distributed`, timed by the method of `c10d bench`.

Usage: distributed.py BACKEND WORK... Each work is a number of bytes to all-reduce, or `ddp` for a
training step. Prints microseconds per call, a line for each.
"""

import importlib
import os
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

BATCHES = 7
BATCH_TIME = 0.010
MOST_CALLS = 10_000


def measure(prepare: Callable[[], object], call: Callable[[], object]) -> float:
    def batch(calls: int) -> float:
        spent = 0
        dist.barrier()
        for _ in range(calls):
            prepare()
            started = time.perf_counter_ns()
            call()
            spent += time.perf_counter_ns() - started
        mean = torch.tensor([spent / 1e9 / calls], dtype=torch.float64)
        dist.all_reduce(mean, dist.ReduceOp.MAX)
        return float(mean.item())

    batch(2)
    calls = max(2, min(MOST_CALLS, int(BATCH_TIME / batch(2))))
    return statistics.median(batch(calls) for _ in range(BATCHES))


def all_reduce(size: int) -> float:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    tensor = torch.empty(size // 4)
    seconds = measure(lambda: tensor.fill_(rank + 1), lambda: dist.all_reduce(tensor))
    if not tensor.eq(ranks * (ranks + 1) // 2).all():
        sys.exit("the sum is wrong")
    return seconds


def ddp() -> float:
    """Ten layers of 1024 by 1024, which is 10.5 million parameters, on batches of 16."""
    layers = [torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.ReLU()) for _ in range(10)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    inputs = torch.randn(16, 1024)

    def step() -> None:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    return measure(lambda: None, step)


def main() -> None:
    backend, *works = sys.argv[1:]
    if backend != "gloo":
        importlib.import_module(backend)
    torch.set_num_threads(1)
    dist.init_process_group(backend)
    for work in works:
        seconds = ddp() if work == "ddp" else all_reduce(int(work))
        if dist.get_rank() == 0:
            print(seconds * 1e6)
    dist.destroy_process_group()
    if backend == "gloo":
        # Gloo's threads now and then abort the process as the interpreter ends.
        sys.stdout.flush()
        os._exit(0)


if __name__ == "__main__":
    main()

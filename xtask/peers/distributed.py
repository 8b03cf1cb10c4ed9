"""`torch.distributed`, timed by the method of `c10d bench`.

Usage: distributed.py BACKEND WORK... Each work is a collective and its bytes, as in
`all_reduce:1024`, or `ddp` for a training step. `shared` is an all-reduce, which our backend makes
on a tensor from `c10d_rs.empty`. Prints microseconds per call, a line for each.
"""

import importlib
import itertools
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


def collective(name: str, size: int) -> float:
    """Every rank's input is its rank plus one, and `expected` is what each block then holds."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    each = torch.arange(1, ranks + 1)
    is_shared = name == "shared" and dist.get_backend() != "gloo"
    whole = (sys.modules["c10d_rs"] if is_shared else torch).empty(size // 4)
    name = "all_reduce" if name == "shared" else name
    block = torch.empty(size // 4 // ranks)
    other = torch.empty_like(whole if name == "all_to_all" else block)
    roots = itertools.cycle(range(ranks))
    root = 0

    def broadcast() -> None:
        nonlocal root
        root = next(roots)
        dist.broadcast(whole, root)

    calls: dict[str, tuple[torch.Tensor, torch.Tensor, Callable[[], object]]] = {
        "all_reduce": (whole, whole, lambda: dist.all_reduce(whole)),
        "broadcast": (whole, whole, broadcast),
        "all_gather": (block, whole, lambda: dist.all_gather_into_tensor(whole, block)),
        "reduce_scatter": (whole, block, lambda: dist.reduce_scatter_tensor(block, whole)),
        "all_to_all": (whole, other, lambda: dist.all_to_all_single(other, whole)),
    }
    source, result, call = calls[name]
    seconds = measure(lambda: source.fill_(rank + 1), call)
    expected = each.sum() if "reduce" in name else each[root] if name == "broadcast" else each
    if not result.view(expected.numel(), -1).eq(expected.view(-1, 1)).all():
        sys.exit(f"the result of {name} is wrong")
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
        name, _, size = work.partition(":")
        seconds = ddp() if name == "ddp" else collective(name, int(size))
        if dist.get_rank() == 0:
            print(seconds * 1e6)
    dist.destroy_process_group()
    if backend == "gloo":
        # Gloo's threads now and then abort the process as the interpreter ends.
        sys.stdout.flush()
        os._exit(0)


if __name__ == "__main__":
    main()

"""A step of DDP that never names our backend. Then rank 3 waits for the file `found`."""

import time
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
layer = torch.nn.Linear(300_000, 1)
model = torch.nn.parallel.DistributedDataParallel(layer)
model(torch.full((300_000,), float(rank))).backward()
assert layer.weight.grad is not None
assert layer.weight.grad.eq(1.5).all()

if rank == 3:
    Path("trained").write_text("yes")
    while not Path("found").exists():
        time.sleep(0.05)
dist.barrier()
dist.destroy_process_group()

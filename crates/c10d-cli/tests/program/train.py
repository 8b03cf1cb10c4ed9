"""An ordinary PyTorch job, whose rank 1 fails the first time."""

import os
import sys

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    dist.barrier()
    rank = dist.get_rank()
    # Gloo's threads can abort an interpreter that exits under them.
    dist.destroy_process_group()
    sys.exit(rank)
sys.stdout.write(f"{sys.argv[1]} {total.item()}\n")
dist.destroy_process_group()

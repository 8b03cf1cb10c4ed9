"""Trains a small model in each way on the backend that is named, and prints rank 0's losses."""

import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


def ddp(model):
    return DistributedDataParallel(model, bucket_cap_mb=0.004)


def ddp_with_a_hook(model):
    model = DistributedDataParallel(model, find_unused_parameters=True)
    model.register_comm_hook(None, fp16_compress_hook)
    return model


def fsdp(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in model[::2]:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(wrap):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 33), nn.Tanh(), nn.Linear(33, 33), nn.Tanh())
    model = wrap(model.append(nn.Linear(33, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    torch.manual_seed(1 + dist.get_rank())
    inputs = torch.randn(32, 8)
    losses = []
    for _ in range(20):
        optimizer.zero_grad()
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


backend = sys.argv[1]
# Newer versions of PyTorch find the backend by its entry point.
if backend != "gloo" and not hasattr(dist.Backend, "_ensure_backend_registered"):
    import c10d_rs  # noqa: F401
dist.init_process_group(backend)
losses = {wrap.__name__: train(wrap) for wrap in [ddp, ddp_with_a_hook, fsdp]}
if dist.get_rank() == 0:
    print(json.dumps(losses))
dist.barrier()
dist.destroy_process_group()
if backend == "gloo":
    # Gloo's threads now and then abort the process as the interpreter ends.
    sys.stdout.flush()
    os._exit(0)

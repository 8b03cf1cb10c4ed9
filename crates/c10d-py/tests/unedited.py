"""Programs that never mention this backend. The argument names one.

Each prints, on rank 0, what it has computed, and which backend it believes in and which it has.
"""

import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn


def describe(group=None):
    group = group or dist.group.WORLD
    dist.all_reduce(total := torch.tensor([1 + dist.get_rank()]), group=group)
    actual = group._get_backend(torch.device("cpu"))
    return [total.item(), dist.get_backend(group), dist.get_backend_config(group), actual.name()]


def groups():
    from torch.distributed.device_mesh import init_device_mesh

    store, rank, size = next(dist.rendezvous("env://"))
    found = []
    for index, backend in enumerate(["gloo", None, "cpu:gloo"]):
        own = dist.PrefixStore(str(index), store)
        dist.init_process_group(backend, store=own, rank=rank, world_size=size)
        mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("outer", "inner"))
        made = [None, dist.new_group(), dist.new_group(backend="gloo"), mesh.get_group("inner")]
        found += map(describe, made)
        dist.barrier()
        dist.destroy_process_group()
    return found


def beside_others():
    from torch.testing._internal.distributed import fake_pg  # noqa: F401

    dist.init_process_group("cpu:gloo,cuda:fake")
    found = [describe(), describe(dist.new_group(backend="gloo"))]
    found.append(type(dist.group.WORLD._get_backend(torch.device("cuda"))).__name__)
    if dist.get_rank() == 0:
        dist.ProcessGroupGloo(dist.HashStore(), 0, 1)
    return found


def model_and_data():
    torch.manual_seed(0)
    inputs = torch.randn(32, 4)
    return nn.Linear(4, 1), torch.utils.data.DataLoader(inputs, batch_size=4)


def with_accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, loader = model_and_data()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for inputs in loader:
        optimizer.zero_grad()
        accelerator.backward(loss := model(inputs).square().mean())
        optimizer.step()
    return [describe(), accelerator.gather(loss.detach()).tolist()]


def with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def training_step(self, inputs):
            loss = self.model(inputs).square().mean()
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet)
    model, loader = model_and_data()
    trainer.fit(Module(model), loader)
    flag = trainer.strategy.reduce(torch.tensor(dist.get_rank() == 1))
    return [describe(), trainer.callback_metrics["loss"].item(), flag.item()]


found = globals()[sys.argv[1]]()
if os.environ["RANK"] == "0":
    print(json.dumps({"found": found, "loaded": "c10d_rs" in sys.modules}), flush=True)
if dist.is_initialized():
    dist.barrier()
    dist.destroy_process_group()
# Gloo's threads now and then abort the process as the interpreter ends.
os._exit(0)

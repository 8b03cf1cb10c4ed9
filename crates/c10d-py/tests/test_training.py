"""DDP and FSDP2 under real launchers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jobs
import pytest
from comparing import GLOO_ONLY_SUMS_SHARDS

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
LAUNCHERS = {
    "torchrun": [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1"],
    "c10d run": [os.environ.get("TESTKIT_C10D", "c10d"), "run", "-n", "2", sys.executable],
}


def losses(launcher, backend):
    command = [*LAUNCHERS[launcher], Path(__file__).with_name("train.py"), backend]
    env = os.environ | jobs.LOOPBACK
    job = subprocess.run(command, env=env, capture_output=True, text=True, timeout=jobs.DEADLINE)
    assert job.returncode == 0, job.stderr
    return json.loads(job.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def on_gloo():
    return losses("c10d run", "gloo")


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_training_reaches_the_losses_of_gloo(launcher, on_gloo):
    """A sum over two ranks has only one order, so the losses are equal to the last bit."""
    ours = losses(launcher, "c10d_rs")
    # FSDP asks for the average of its shards.
    compared = ours.keys() - {"fsdp"} if GLOO_ONLY_SUMS_SHARDS else ours.keys()
    assert all(ours[name] == on_gloo[name] for name in compared)
    assert all(run[-1] < run[0] / 4 for run in ours.values())

"""Programs that ask for Gloo, with `C10D_REPLACE_GLOO` and without."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import c10d_rs
import jobs
import pytest
import torch
import torch.distributed as dist

NOTICE = "c10d_rs: this backend takes Gloo's place"
CAN_MIX = torch.__version__ >= "2.14"


def run(program, replace):
    """What the program has found, and our lines among its errors."""
    launcher = [os.environ.get("TESTKIT_C10D", "c10d"), "run", "-n", "2", sys.executable]
    command = [*launcher, Path(__file__).with_name("unedited.py"), program]
    env = os.environ | jobs.LOOPBACK | {"C10D_REPLACE_GLOO": "1" if replace else ""}
    job = subprocess.run(command, env=env, capture_output=True, text=True, timeout=jobs.DEADLINE)
    assert job.returncode == 0, job.stderr
    report = json.loads(job.stdout.splitlines()[-1])
    assert report["loaded"] == replace
    return report["found"], [line for line in job.stderr.splitlines() if "c10d_rs" in line]


def with_actual(description, backend):
    return [*description[:-1], backend]


def test_every_way_to_ask_for_gloo_gets_us_and_the_program_sees_no_difference():
    (theirs, silence), (ours, lines) = run("groups", False), run("groups", True)
    assert theirs == [with_actual(it, "gloo") for it in ours]
    assert ours == [with_actual(it, "c10d_rs") for it in theirs]
    assert (silence, lines) == ([], [NOTICE])


def test_a_mixed_group_keeps_its_other_half_and_real_gloo_is_reported():
    (mixed, plain, other_half), lines = run("beside_others", True)
    config = "cpu:gloo,cuda:fake"
    assert mixed == [3, config, config, "c10d_rs" if CAN_MIX else "gloo"]
    assert (plain[-1], other_half) == ("c10d_rs", "FakeProcessGroup")
    assert NOTICE in lines and "real Gloo runs in a group that __main__.beside_others" in lines[-1]
    assert any("a mixed group needs PyTorch 2.14" in line for line in lines) != CAN_MIX


@pytest.mark.parametrize("library", ["accelerate", "lightning"])
def test_a_library_trains_to_the_same_losses(library):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"{library} is not installed; `cargo xtask ci --full` has it")
    (theirs, _), (ours, lines) = (run(f"with_{library}", it) for it in [False, True])
    assert ours == [with_actual(theirs[0], "c10d_rs"), *theirs[1:]]
    assert lines == [NOTICE]


def by_a_call(rank, size):
    c10d_rs.replace_gloo()
    group = dist.new_group()
    dist.all_reduce(tensor := torch.ones(1), group=group)
    dist.monitored_barrier()
    return tensor.item(), dist.group.WORLD.name(), group.name(), dist.get_backend(group)


def test_the_function_replaces_gloo_in_later_groups():
    assert jobs.run(by_a_call, backend="gloo") == [(2, "gloo", "c10d_rs", "gloo")] * 2


def halves(rank, size):
    dist.all_reduce(tensor := torch.ones(1), group=(group := dist.new_group()))
    return tensor.item(), [group._get_backend(torch.device(it)).name() for it in ["cpu", "cuda"]]


def test_our_name_in_a_mixed_group_keeps_the_other_half():
    expected = (2, ["c10d_rs" if CAN_MIX else "gloo", "gloo"])
    assert jobs.run(halves, backend="cpu:c10d_rs,cuda:gloo") == [expected] * 2


def on_the_gpu(rank, size):
    c10d_rs.replace_gloo()
    jobs.init("gloo", rank, size)
    tensor = torch.ones(3, device="cuda")
    dist.all_reduce(tensor, async_op=True).get_future().wait()
    return tensor.tolist()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_in_the_place_of_gloo_cuda_tensors_go_through_the_host():
    assert jobs.run(on_the_gpu, backend=None) == [[2, 2, 2]] * 2


def test_a_wrong_value_of_the_variable_is_named():
    env = os.environ | {"C10D_REPLACE_GLOO": "maybe"}
    job = subprocess.run([sys.executable, "-c", "import torch"], env=env, capture_output=True)
    assert job.returncode and b'C10D_REPLACE_GLOO is "maybe", but must be 1' in job.stderr

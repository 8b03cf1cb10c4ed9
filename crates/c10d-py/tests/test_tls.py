"""Gloo's TLS variables."""

import os
import subprocess

import jobs
import pytest
import torch
import torch.distributed as dist

PREFIX = "GLOO_DEVICE_TRANSPORT_TCP_TLS_"


@pytest.fixture
def variables(tmp_path):
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-noenc"]
    for words in [
        "-subj /CN=ca -keyout ca.key -out ca.pem",
        "-subj /CN=rank -keyout rank.key -out rank.pem -CA ca.pem -CAkey ca.key"
        " -addext basicConstraints=CA:FALSE",
    ]:
        subprocess.run(request + words.split(), cwd=tmp_path, check=True, capture_output=True)
    files = {"CA_FILE": "ca.pem", "CERT": "rank.pem", "PKEY": "rank.key"}
    paths = {PREFIX + name: str(tmp_path / file) for name, file in files.items()}
    return paths | {"GLOO_DEVICE_TRANSPORT": "TCP_TLS", "C10D_TRANSPORT": "tcp"}


def total(rank, size):
    dist.all_reduce(tensor := torch.full((1 << 20,), rank + 1.0))
    return tensor.unique().tolist()


def test_a_job_runs_with_them(variables):
    assert jobs.run(total, env=variables) == [[3.0]] * 2


def refusal(rank, size):
    if rank == 1:
        del os.environ["GLOO_DEVICE_TRANSPORT"]
    with pytest.raises(Exception, match="rank 0 demands TLS, but rank 1 has no certificate"):
        dist.init_process_group("c10d_rs", f"file://{os.getcwd()}/store", None, size, rank)


def test_a_rank_without_them_is_turned_away(variables):
    jobs.run(refusal, backend=None, env=variables)

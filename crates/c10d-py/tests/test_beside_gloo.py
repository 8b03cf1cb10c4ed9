"""Each case gives on this backend what it gives on Gloo."""

import functools
import warnings

import jobs
import pytest
import torch
import torch.distributed as dist
from cases import CASES


class Refusal(str):
    """What Gloo said when it could not do a case."""


def all_cases(rank, size):
    # The cases use the deprecated names, because every supported version of PyTorch has those.
    warnings.simplefilter("ignore", FutureWarning)
    results = {}
    for name, case in CASES.items():
        try:
            results[name] = case(rank, size)
        except RuntimeError as error:
            if dist.get_backend() != "gloo":
                raise AssertionError(name) from error
            results[name] = Refusal(error)
    return results


@functools.cache
def results(backend, transport="auto"):
    try:
        return jobs.run(all_cases, 3, backend=backend, env={"C10D_TRANSPORT": transport})
    except AssertionError as error:
        return error


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    elif isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == theirs


@pytest.mark.parametrize("name", CASES)
def test_a_case_gives_what_it_gives_on_gloo(name):
    runs = [results("gloo"), results("c10d_rs", "shm"), results("c10d_rs", "tcp")]
    for run in runs:
        if isinstance(run, AssertionError):
            pytest.exit(f"a job failed: {run}", 1)
    theirs, *ours = ([rank[name] for rank in run] for run in runs)
    assert_same(*ours)
    if isinstance(theirs[0], Refusal):
        pytest.skip(f"this version's Gloo cannot do it: {theirs[0].splitlines()[0][:80]}")
    assert_same(ours[0], theirs)

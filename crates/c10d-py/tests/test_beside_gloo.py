"""Each case gives on this backend what it gives on Gloo."""

import contextlib

import pytest
import torch
from cases import CASES
from comparing import assert_like_gloo, assert_same, attempt, results


def all_cases(rank, size):
    return {name: attempt(case, rank, size) for name, case in CASES.items()}


def with_one_rank_profiled(rank, size):
    """Rank 1's calls go through the dispatcher, and must pair with those that go past it."""
    with torch.autograd.profiler.profile() if rank == 1 else contextlib.nullcontext():
        return all_cases(rank, size)


@pytest.mark.parametrize("name", CASES)
def test_a_case_gives_what_it_gives_on_gloo(name):
    runs = [
        results(all_cases, 3, "gloo"),
        results(all_cases, 3, "c10d_rs", "shm"),
        results(with_one_rank_profiled, 3, "c10d_rs", "tcp"),
    ]
    theirs, *ours = ([rank[name] for rank in run] for run in runs)
    assert_same(*ours)
    assert_like_gloo(ours[0], theirs)

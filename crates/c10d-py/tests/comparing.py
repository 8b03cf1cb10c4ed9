"""Running cases on Gloo and on this backend, and comparing what they leave."""

import functools
import warnings

import jobs
import pytest
import torch

# There, every reduce-scatter of Gloo's sums, whatever the operator.
GLOO_ONLY_SUMS_SHARDS = torch.__version__ < "2.9"


class Refusal(str):
    """What a backend said when it could not do a case."""


def attempt(case, *arguments):
    # The cases use the deprecated names, because every supported version of PyTorch has those.
    warnings.simplefilter("ignore", FutureWarning)
    try:
        return case(*arguments)
    except (RuntimeError, ValueError) as error:
        return Refusal(f"{type(error).__name__}: {error}")


@functools.cache
def _run_once(body, size, backend, transport):
    try:
        return jobs.run(body, size, backend=backend, env={"C10D_TRANSPORT": transport})
    except AssertionError as error:
        return error


def results(body, size, backend, transport="auto"):
    """What `body` gives on each rank. The job runs once, however many tests ask."""
    outcome = _run_once(body, size, backend, transport)
    if isinstance(outcome, AssertionError):
        pytest.exit(f"a job failed: {outcome}", 1)
    return outcome


def assert_like_gloo(ours, theirs):
    """Takes each rank's result. Where Gloo has none, the case's own assertions must do."""
    for result in ours:
        assert not isinstance(result, Refusal), f"{result}\nGloo: {theirs[0]}"
    if isinstance(theirs[0], Refusal):
        pytest.skip(f"this version's Gloo cannot do it: {theirs[0].splitlines()[0][:80]}")
    assert_same(ours, theirs)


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

"""Seeded random calls, dtypes, strides and sub-groups, beside Gloo.

Gloo gets contiguous tensors, since it ignores strides or refuses them. `SEED` and `CALLS` in the
environment choose a longer run.
"""

import math
import os
import random

import torch
import torch.distributed as dist
from comparing import GLOO_ONLY_SUMS_SHARDS, Refusal, assert_same, attempt, results
from jobs import data

SEED = int(os.environ.get("SEED", 1))
CALLS = int(os.environ.get("CALLS", 400))
GROUPS = [[0, 1, 2, 3], [0, 2], [1, 2, 3], [3]]
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
DTYPES = [*FLOATS, *INTEGERS, torch.bool, torch.complex64, torch.float8_e4m3fn]
KINDS = """all_reduce all_reduce_coalesced reduce broadcast all_gather all_gather_single gather
scatter reduce_scatter reduce_scatter_single all_to_all all_to_all_single ring""".split()
LAYOUTS = [
    torch.clone,
    lambda it: it.transpose(0, -1).contiguous().transpose(0, -1),
    lambda it: torch.stack([it, it], -1)[..., 1],
    lambda it: torch.cat([it.flatten()[:1], it.flatten()])[min(it.numel(), 1) :].view(it.shape),
]


class Call:
    """One call. All ranks draw the same choices from `draw`."""

    def __init__(self, index, group, is_strided):
        self.draw = draw = random.Random(f"{SEED} {index}")
        self.group = group
        self.rank, self.size = group.rank(), group.size()
        self.root = draw.randrange(self.size)
        self.dtype = draw.choice(DTYPES)
        self.shape = [draw.choice([0, 1, 2, 3, 5, 7, 40, 200]) for _ in range(draw.randint(1, 2))]
        self.keywords = {"group": group, "async_op": draw.random() < 0.5}
        self.op = getattr(dist.ReduceOp, draw.choice(self.operators()))
        self.shard_op = dist.ReduceOp.SUM if GLOO_ONLY_SUMS_SHARDS else self.op
        self.own = random.Random(f"{SEED} {index} {self.rank}")
        self.layouts = LAYOUTS if is_strided else [torch.clone] * len(LAYOUTS)

    def operators(self):
        if self.dtype.is_complex:
            return ["SUM"]
        bitwise = [] if self.dtype.is_floating_point else ["BAND", "BOR", "BXOR"]
        # Only then is an average exact, whether it divides first or last.
        average = ["AVG"] if self.dtype.is_floating_point and self.size != 3 else []
        return ["SUM", "PRODUCT", "MIN", "MAX", *bitwise, *average]

    def tensor(self, blocks=1, rows=None):
        shape = [self.shape[0] * blocks if rows is None else rows, *self.shape[1:]]
        values = data(self.own.randrange(1000), math.prod(shape), dtype=self.dtype).view(shape)
        return self.own.choice(self.layouts)(values)

    def blocks(self, at_root_only=False):
        has_them = self.rank == self.root or not at_root_only
        return [self.tensor() for _ in range(self.size)] if has_them else None

    def make(self, function, *arguments, **keywords):
        """Gives the first argument, which holds the result."""
        if work := function(*arguments, **self.keywords, **keywords):
            work.wait()
        return arguments[0]

    def all_reduce(self):
        return self.make(dist.all_reduce, self.tensor(), self.op)

    def all_reduce_coalesced(self):
        return self.make(dist.all_reduce_coalesced, [self.tensor(), self.tensor(2)], self.op)

    def reduce(self):
        tensor = self.make(dist.reduce, self.tensor(), op=self.op, group_dst=self.root)
        # On the other ranks, Gloo leaves partial results.
        return tensor if self.rank == self.root else None

    def broadcast(self):
        return self.make(dist.broadcast, self.tensor(), group_src=self.root)

    def all_gather(self):
        return self.make(dist.all_gather, self.blocks(), self.tensor())

    def all_gather_single(self):
        return self.make(dist.all_gather_into_tensor, self.tensor(self.size), self.tensor())

    def gather(self):
        self.make(dist.gather, self.tensor(), blocks := self.blocks(True), group_dst=self.root)
        return blocks

    def scatter(self):
        return self.make(dist.scatter, self.tensor(), self.blocks(True), group_src=self.root)

    def reduce_scatter(self):
        return self.make(dist.reduce_scatter, self.tensor(), self.blocks(), self.shard_op)

    def reduce_scatter_single(self):
        tensors = self.tensor(), self.tensor(self.size)
        return self.make(dist.reduce_scatter_tensor, *tensors, self.shard_op)

    def all_to_all(self):
        return self.make(dist.all_to_all, self.blocks(), self.blocks())

    def all_to_all_single(self):
        rows = [[self.draw.randrange(4) for _ in range(self.size)] for _ in range(self.size)]
        sent, received = rows[self.rank], [row[self.rank] for row in rows]
        tensors = self.tensor(rows=sum(received)), self.tensor(rows=sum(sent))
        return self.make(dist.all_to_all_single, *tensors, received, sent)

    def ring(self):
        if self.size == 1:
            return None
        works = [
            dist.irecv(tensor := self.tensor(), None, self.group, 3, (self.rank - 1) % self.size),
            dist.isend(self.tensor(), None, self.group, 3, (self.rank + 1) % self.size),
        ]
        assert all(work.wait() for work in works)
        return tensor


def comparable(result):
    if isinstance(result, list):
        return [comparable(it) for it in result]
    if not isinstance(result, torch.Tensor):
        return result
    # Gloo adds bools as bytes.
    is_bool = result.dtype is torch.bool
    return result.view(torch.uint8) != 0 if is_bool else result.to(torch.complex128).contiguous()


def all_calls(rank, size):
    groups = [dist.new_group(ranks) for ranks in GROUPS]
    draw, done = random.Random(SEED), {}
    for index in range(CALLS):
        which, kind = draw.randrange(len(GROUPS)), draw.choice(KINDS)
        if rank in GROUPS[which]:
            call = Call(index, groups[which], dist.get_backend() != "gloo")
            name = f"{index}: {kind} on {GROUPS[which]}, {call.dtype} {call.shape} {call.op}"
            done[name] = comparable(attempt(getattr(call, kind)))
    dist.barrier()
    return done


def test_random_calls_give_what_they_give_on_gloo():
    compared = set()
    for ours, theirs in zip(
        *(results(all_calls, 4, it) for it in ["c10d_rs", "gloo"]), strict=True
    ):
        for name, expected in theirs.items():
            if not isinstance(expected, Refusal):
                try:
                    assert_same(ours[name], expected)
                except AssertionError as error:
                    raise AssertionError(f"call {name} gave {ours[name]}") from error
                compared.add(name)
    assert len(compared) > CALLS / 2

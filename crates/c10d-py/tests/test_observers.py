"""What reaches a collective through a tracer, mode, transform, subclass or compiler."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from comparing import Refusal, assert_like_gloo, assert_same, attempt, results
from jobs import data
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def doubled_total(tensor):
    total = tensor.clone()
    dist.all_reduce(total, dist.ReduceOp.MAX)
    return total * 2


def every_call(rank):
    def pair():
        return [torch.ones(2), torch.ones(2)]

    tensor = torch.ones(2)
    dist.all_reduce(torch.ones(2, 3))
    dist.all_reduce(torch.ones(4), async_op=True).wait()
    dist.all_reduce_coalesced([tensor, torch.ones(3)])
    dist.broadcast(tensor, 0)
    dist.reduce(tensor, 0)
    dist.all_gather(pair(), tensor)
    dist.all_gather_into_tensor(torch.ones(4), tensor)
    dist.all_gather_coalesced([[it] for it in pair()], [tensor])
    dist.gather(tensor, None if rank else pair())
    dist.scatter(tensor, None if rank else pair())
    dist.all_to_all_single(torch.ones(4), torch.ones(4))
    dist.barrier()
    for source in [1, None]:
        dist.send(tensor, 0) if rank else dist.recv(tensor, source)


def operators(graph):
    return [str(node.target) for node in graph.graph.nodes if "c10d" in str(node.target)]


@case
def traced(rank):
    found = operators(make_fx(doubled_total)(data(rank, 3)))
    assert found == ["c10d.allreduce_.default"]
    return found


@case
def traced_and_replayed(rank):
    def gathered(tensor):
        dist.all_gather_into_tensor(whole := tensor.new_empty(6), tensor)
        return whole

    whole = make_fx(gathered)(torch.zeros(3))(data(rank, 3))
    # The graph does not wait for its call.
    dist.barrier()
    return whole


@case
def traced_before_dispatch(rank):
    return operators(make_fx(doubled_total, pre_dispatch=True)(data(rank, 3)))


@case
def exported(rank):
    class Model(nn.Module):
        def forward(self, tensor):
            return doubled_total(tensor)

    return torch.export.export(Model(), (torch.zeros(3),)).module()(data(rank, 3)).tolist()


@case
def without_data(rank):
    import torch.distributed._tools.fake_collectives

    shapes = []
    # Rank 1 makes no such call, so one that was really made would be a mismatch.
    for mode in [] if rank else [torch.device("meta"), FakeTensorMode()]:
        with mode:
            dist.all_reduce(tensor := torch.ones(3))
            dist.all_gather_into_tensor(whole := torch.empty(6), tensor)
        shapes.append(whole.shape)
    return shapes, doubled_total(data(rank, 3))


@case
def seen_by_a_mode(rank):
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(str(operator))
            return operator(*args, **kwargs or {})

    with Watch():
        every_call(rank)
        dist.reduce_scatter_tensor(torch.ones(2), torch.ones(4))
        dist.monitored_barrier()
    return [name for name in seen if name.startswith("c10d")]


@case
def counted(rank):
    from torch.distributed.tensor.debug import CommDebugMode

    with CommDebugMode() as mode:
        doubled_total(data(rank, 3))
        functional.all_gather_tensor(data(rank, 3), 0, dist.group.WORLD).tolist()
    assert mode.get_total_counts() == 2
    return {str(operator): count for operator, count in mode.get_comm_counts().items()}


@case
def profiled(rank):
    with torch.profiler.profile(record_shapes=True) as profile:
        every_call(rank)
        dist.all_reduce(torch.ones(2, 3).to_sparse())
    prefix = f"{dist.get_backend()}:"
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    own = [(it.name.removeprefix(prefix), it.input_shapes) for it in events if prefix in it.name]
    assert len(own) == 15
    return own, [it.name for it in events if it.name.startswith("c10d::")]


class Twins(torch.Tensor):
    """Runs each operator on two tensors."""

    def __new__(cls, left, right):
        self = torch.Tensor._make_wrapper_subclass(cls, left.shape, dtype=left.dtype)
        self.halves = (left, right)
        return self

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        for side in (0, 1):
            own = tree_map_only(cls, lambda twins, side=side: twins.halves[side], args)
            _, work = operator(*own, **kwargs or {})
            dist.Work.unbox(work).wait()
        return args[0], work


class Tagged(torch.Tensor):
    pass


@case
def subclasses(rank):
    dist.all_reduce(twins := Twins(data(rank, 3), data(rank, 3, salt=1)))
    dist.all_reduce(tagged := data(rank, 3).as_subclass(Tagged))
    dist.all_reduce(pending := functional.all_reduce(data(rank, 3), "sum", dist.group.WORLD))
    return twins.halves, tagged.tolist(), pending.tolist()


@case
def waited_for_by_a_graph(rank):
    with functional.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(tensor := data(rank, 1 << 20), async_op=True)
        registered = torch._C._distributed_c10d._get_work_registry_size()
        return registered, torch.ops._c10d_functional.wait_tensor(tensor).sum()


if hasattr(dist.ProcessGroup, "register_pre_hook"):

    @case
    def hooked(rank):
        group, seen = dist.new_group(), []
        group.register_pre_hook(1, lambda arguments: seen.append(str(arguments.name)))
        dist.all_reduce(data(rank, 3), group=group)
        assert seen
        return seen


@case
def compiled_ddp(rank):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model = nn.parallel.DistributedDataParallel(model)
    model = torch.compile(model, backend="aot_eager")
    for step in range(3):
        model(data(rank, 5, 4, salt=step)).square().sum().backward()
    return [parameter.grad for parameter in model.parameters()]


@case
def compiled_whole(rank):
    def function(tensor):
        dist.all_gather_into_tensor(whole := tensor.new_empty(6), doubled_total(tensor))
        return functional.all_reduce(whole, "sum", dist.group.WORLD) + 1

    return torch.compile(function, backend="aot_eager", fullgraph=True)(data(rank, 3))


@case
def compiled_in_parts(rank):
    def function(tensor):
        tensor = tensor + 1
        dist.all_reduce(tensor, async_op=True).wait()
        dist.barrier()
        future = dist.all_reduce(tensor * 2, async_op=True).get_future()
        dist.send(tensor, 0) if rank else dist.recv(tensor, 1)
        return future.then(lambda it: it.value()[0] + 1).wait() + tensor

    return torch.compile(function, backend="eager")(data(rank, 3))


TRANSFORMS = {
    "vmap": torch.vmap(doubled_total),
    "grad": torch.func.grad(lambda tensor: doubled_total(tensor).sum()),
    "functionalize": torch.func.functionalize(doubled_total),
}
if hasattr(torch.jit, "trace"):
    TRANSFORMS["jit"] = lambda it: torch.jit.trace(doubled_total, it * 0, check_trace=False)(it)


def all_cases(rank, size):
    done = {name: attempt(case, rank) for name, case in CASES.items()}
    return done | {name: attempt(it, data(rank, 2, 3)) for name, it in TRANSFORMS.items()}


def of_both(name):
    return ([rank[name] for rank in results(all_cases, 2, it)] for it in ["c10d_rs", "gloo"])


@pytest.mark.parametrize("name", CASES)
def test_a_case_gives_what_it_gives_on_gloo(name):
    assert_like_gloo(*of_both(name))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_gives_what_it_gives_on_gloo_or_is_refused_as_there(name):
    ours, theirs = of_both(name)
    if isinstance(theirs[0], Refusal):
        assert all(isinstance(result, Refusal) for result in ours)
    else:
        assert_same(ours, theirs)

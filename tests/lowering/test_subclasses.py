"""Which of torch's tensor subclasses and tools keep the kernel, and what they see of it."""

import json

import pytest
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.testing._internal.two_tensor import TwoTensor

import opsreg


@pytest.fixture
def seen():
    """The types that the kernel and its backward were given."""
    return []


@pytest.fixture
def cube(name, seen):
    @opsreg.op(name)
    def cube(x: Tensor) -> Tensor:
        return x**3

    def backward(grad, x):
        seen.append(type(grad))
        return 3 * x**2 * grad

    @cube.kernel("mine", backward=backward)
    def _(x):
        seen.append(type(x))
        return x**3

    return cube


def test_a_parameter_that_overrides_nothing_keeps_the_kernel(cube, seen):
    class Tagged(torch.nn.Parameter):
        pass

    cube(x := Tagged(torch.tensor([2.0]))).backward()
    assert (seen, x.grad) == ([Tagged, Tensor], 12)


def test_a_subclass_that_sees_operators_gets_the_reference(cube, seen):
    out = cube(TwoTensor(torch.tensor([2.0]), torch.tensor([3.0])))
    assert (seen, out.a, out.b) == ([], 8, 27)


def test_the_kernel_waits_for_a_collective_in_both_passes(cube, seen):
    class Collective(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: AsyncCollectiveTensor(x.clone()))

    x = torch.tensor([2.0], requires_grad=True)
    out = Collective.apply(cube(Collective.apply(x)))
    out.backward(torch.ones(1))
    assert (seen, x.grad) == ([Tensor, Tensor], 12)


def test_the_profiler_shows_an_eager_call_by_its_name(cube):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        cube(torch.ones(1))
    (event,) = (event for event in profile.events() if event.name == cube.name)
    assert "aten::pow" in {child.name for child in event.cpu_children}


RANKS = """
import json, sys, torch, torch.distributed as dist, opsreg
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

def refusal(call):
    try:
        call()
    except opsreg.ArgumentError as error:
        return str(error)

def main(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    q, offsets = torch.randn(9, 2, 8, requires_grad=True), torch.tensor([0, 4, 9])
    attend = lambda q, **more: opsreg.ops.hstu_attention(q, q, q, offsets, max_len=5, **more)
    (due,) = torch.autograd.grad(attend(q).square().sum(), q)
    for run in attend, torch.compile(attend, backend="aot_eager", fullgraph=True):
        for placement in Replicate(), Shard(1):
            own = distribute_tensor(q.detach(), mesh, [placement]).requires_grad_()
            (out := run(own)).square().sum().backward()
            torch.testing.assert_close(out.full_tensor(), attend(q))
            torch.testing.assert_close(own.grad.full_tensor(), due)
    cache, rows = distribute_tensor(torch.zeros(2, 4, 2, 8), mesh, [Shard(2)]), q.detach()[:1]
    refused = [
        refusal(lambda: attend(own, dropout=0.5)),
        refusal(lambda: opsreg.ops.paged_write(cache, cache.clone(), rows, rows, offsets[:1])),
    ]
    if rank == 0:
        print(json.dumps(refused), flush=True)
    dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(main, (sys.argv[1],), nprocs=2)
"""


@pytest.mark.skipif(not dist.is_gloo_available(), reason="needs gloo")
def test_dtensors_give_what_their_whole_tensors_give(python, tmp_path):
    (script := tmp_path / "ranks.py").write_text(RANKS)
    done = python([script, tmp_path / "store"], GLOO_SOCKET_IFNAME="lo")
    dropping, writing = json.loads(done.stdout.splitlines()[-1])
    assert "dropout must be 0 for DTensors" in dropping
    assert "key_cache is written in place, so must be replicated" in writing

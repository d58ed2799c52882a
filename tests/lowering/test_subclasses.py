"""Which of torch's tensor subclasses and tools keep the kernel, and what they see of it."""

import pytest
import torch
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


def test_the_profiler_shows_an_eager_call_by_its_name_and_flops(cube):
    cube.flops(lambda x: 7 * x.numel())
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        cube(torch.ones(3, requires_grad=True)).sum().backward()
    events = {event.name: event for event in profile.events()}
    assert (events[cube.name].input_shapes, events[cube.name].kwinputs) == ([[3]], {"flops": 21})
    assert "aten::pow" in {child.name for child in events[f"{cube.name} backward"].cpu_children}

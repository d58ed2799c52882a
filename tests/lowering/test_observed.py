"""What `FlopCounterMode`, selective checkpointing and ONNX's exporter see of an op."""

from functools import partial

import pytest
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import opsreg
from opsreg._torch.graphs import FakeTensorMode


@pytest.fixture
def runs():
    return []


@pytest.fixture
def gram(name, runs):
    @opsreg.op(name)
    def gram(x: Tensor) -> Tensor:
        runs.extend(["reference"] * (type(x) is Tensor and not x.is_meta))
        return (x @ x.T).exp()

    def backward(grad, x, result):
        return ((own := grad * result) + own.T) @ x

    @gram.kernel("mine", backward=backward, saves="result")
    def _(x):
        runs.append("mine")
        return (out := (x @ x.T).exp()), out.clone()

    return gram


@pytest.mark.parametrize("route", ["mine", "reference"])
@pytest.mark.parametrize("declared", [None, 1000])
def test_flops_are_counted_under_the_ops_name(gram, route, declared):
    if declared:
        gram.flops(lambda x: declared)
    x = torch.ones(3, 2, requires_grad=True)
    with FlopCounterMode(display=False) as counter, opsreg.pin(route, gram):
        gram(x).sum().backward()
    counts = {str(key): n for key, n in counter.get_flop_counts()["Global"].items()}
    assert counts == {gram.name.replace("::", "."): 3 * (declared or 36)}
    torch.testing.assert_close(x.grad, torch.full((3, 2), 6 * torch.e**2))


def test_flops_are_counted_on_fake_tensors_too(gram):
    gram.flops(lambda x: 1000)
    with FakeTensorMode(), FlopCounterMode(display=False) as counter:
        gram(torch.ones(3, 2, requires_grad=True)).sum().backward()
    assert counter.get_total_flops() == 3000


def selective(block, *saved):
    policy = partial(create_selective_checkpoint_contexts, list(saved))
    return lambda x: checkpoint(block, x, use_reentrant=False, context_fn=policy)


@pytest.mark.parametrize("route", ["mine", "reference"])
@pytest.mark.parametrize("saved", [False, True])
def test_a_checkpoints_policy_decides_whether_it_runs_again(gram, runs, route, saved):
    def block(x):
        return gram(gram(x).sin() / 3).sin()

    x = torch.rand(3, 2, requires_grad=True)
    with opsreg.pin(route, gram):
        (due,) = torch.autograd.grad(block(x).sum(), x)
        runs.clear()
        selective(block, *[gram._overload] * saved)(x).sum().backward()
    assert runs == [route] * (2 if saved else 4)
    assert torch.equal(x.grad, due)


def test_a_saved_call_leaves_later_masks_and_writes_right(name):
    @opsreg.op(name, dropout="rate")
    def dropped(x: Tensor, rate: float) -> Tensor:
        return torch.nn.functional.dropout(x, rate)

    for then in torch.nn.functional.dropout, lambda y: y.mul_(2):

        def block(x, then=then):
            return then(dropped(x, 0.5)).square()

        x = torch.ones(64, requires_grad=True)
        (out := selective(block, dropped._overload)(x)).sum().backward()
        assert torch.equal(x.grad, 2 * out)


@pytest.mark.parametrize("saved", [False, True])
def test_the_policy_holds_in_compiled_code(gram, traced, graphs, saved):
    x = torch.rand(3, 2, requires_grad=True)
    traced(selective(lambda x: gram(x).sin(), *[gram._overload] * saved))(x).sum().backward()
    repeated = graphs[1].find_nodes(op="call_function", target=torch.ops.aten.exp.default)
    assert len(repeated) == (0 if saved else 1)


def test_onnx_gets_the_reference(gram):
    from onnx.reference import ReferenceEvaluator

    gram.kernel("wrong")(lambda x: x @ x.T)

    class Model(torch.nn.Module):
        def forward(self, x):
            return gram(x)

    x = torch.rand(3, 2)
    program = torch.onnx.export(Model().eval(), (x,), dynamo=True, verbose=False)
    (out,) = ReferenceEvaluator(program.model_proto).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(out), (x @ x.T).exp())

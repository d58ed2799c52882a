import pytest
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import opsreg


@pytest.fixture
def op(name):
    @opsreg.op(name)
    def scaled_exp(x: Tensor, weight: Tensor) -> Tensor:
        return x.exp() * weight

    return scaled_exp


def add_kernel(op, backward):
    @op.kernel("saving", backward=backward, saves="exp")
    def _(x, weight):
        exp = x.exp()
        return exp * weight, exp


def tenfold_backward(grad, weight, exp, needs_grad):
    """Ten times the truth, so that a test can tell that it ran."""
    grads = {"x": 10 * grad * exp * weight, "weight": 10 * grad * exp}
    return {name: grads[name] for name in needs_grad}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_saved_tensor_reaches_the_backward_and_not_the_caller(op, traced, compiled, checkpointed):
    add_kernel(op, tenfold_backward)

    def function(*args):
        return checkpoint(op, *args, use_reentrant=False) if checkpointed else op(*args)

    x, weight = torch.zeros(2, requires_grad=True), torch.tensor([2.0, 3.0])
    out = (traced(function) if compiled else function)(x, weight)
    out.sum().backward()
    assert (out.tolist(), x.grad.tolist()) == ([2, 3], [20, 30])


def test_a_kernel_runs_in_inference_mode(op, traced):
    add_kernel(op, tenfold_backward)
    weight = torch.nn.Parameter(torch.ones(2))
    with torch.inference_mode(), opsreg.pin("saving", op):
        assert [call(torch.zeros(2), weight).sum() for call in (op, traced(op))] == [2, 2]


def test_a_kept_input_that_changed_is_noticed(op):
    add_kernel(op, tenfold_backward)
    weight = torch.ones(2)
    out = op(torch.zeros(2, requires_grad=True), weight)
    weight.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_missing_gradient_is_an_error_and_not_zero(op):
    add_kernel(op, lambda grad: {"x": grad})
    out = op(torch.zeros(2), torch.ones(2, requires_grad=True))
    with pytest.raises(opsreg.DeclarationError, match="gave no gradient for weight"):
        out.sum().backward()


def test_a_second_derivative_is_refused_if_an_input_was_not_kept(op):
    add_kernel(op, tenfold_backward)
    x, weight = torch.zeros((), requires_grad=True), torch.tensor(5.0)
    with pytest.raises(
        opsreg.RouteError, match=r"does not keep x; run the forward under opsreg.pin"
    ):
        torch.autograd.grad(op(x, weight), x, create_graph=True)
    with opsreg.pin("reference"):
        (first,) = torch.autograd.grad(op(x, weight), x, create_graph=True)
    assert torch.autograd.grad(first, x) == (5,)


@pytest.fixture
def power(name):
    """Its kernel's backward is ten times the truth, and works on memory as a launch does."""

    @opsreg.op(name, dropout="rate")
    def power(x: Tensor, y: Tensor, n: int = 2, rate: float = 0.0) -> Tensor:
        return x**n * y

    def backward(grad, x, y):
        grad, x, y = (one.detach().numpy() for one in (grad, x, y))
        return {
            "x": torch.from_numpy(30 * grad * x**2 * y),
            "y": torch.from_numpy(10 * grad * x**3),
        }

    power.kernel("mine", backward=backward)(lambda x, y, n, rate: x**n * y)
    return power


def test_a_second_derivative_comes_from_the_reference(power):
    x = torch.tensor([2.0], requires_grad=True)
    assert torch.autograd.grad(power(x, x, 3), x)[0] == 320
    (first,) = torch.autograd.grad(power(x, x, 3), x, create_graph=True)
    assert (first, *torch.autograd.grad(first, x)) == (32, 48)


def test_batched_gradients_come_from_the_reference(power):
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    out, rows, jacobian = power(x, torch.ones(2), 3), torch.eye(2), [[3, 0], [0, 12]]
    by_flag = torch.autograd.grad(out, x, rows, is_grads_batched=True, retain_graph=True)
    by_vmap = torch.vmap(lambda row: torch.autograd.grad(out, x, row))(rows)
    assert by_flag[0].tolist() == by_vmap[0].tolist() == jacobian


def test_the_reference_does_not_follow_a_kernel_that_dropped_elements(power):
    x = torch.ones(1, requires_grad=True)
    with pytest.raises(opsreg.RouteError, match="since it drops other elements"):
        torch.autograd.grad(power(x, x, rate=0.5), x, create_graph=True)


def test_a_forward_may_ask_whether_a_backward_follows(name):
    @opsreg.op(name)
    def double(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return 2 * x

    asked = []
    double.kernel("asks", backward=lambda grad: {"x": 2 * grad})(
        lambda x, y, needs_grad: (asked.append(needs_grad), 2 * x)[1]
    )
    x, y = torch.ones(2, requires_grad=True), torch.ones(2)
    double(x, y)
    with torch.no_grad():
        double(x, y)
    assert asked == [("x",), ()]


def test_a_backward_may_ask_for_a_dtype_without_keeping_the_tensor(op):
    asked = []

    def backward(grad, exp, weight_dtype):
        asked.append(weight_dtype)
        return {"weight": (grad * exp).to(weight_dtype)}

    add_kernel(op, backward)
    weight = torch.ones(2, dtype=torch.float16, requires_grad=True)
    changed = weight.clone()
    out = op(torch.zeros(2), changed)
    changed.zero_()
    out.sum().backward()
    assert (asked, weight.grad.tolist()) == ([torch.float16], [1, 1])


def test_a_kernel_made_of_torchs_own_gets_aligned_rows(name, device):
    @opsreg.op(name)
    def attend(x: Tensor) -> Tensor:
        return (x @ x.mT / 4).softmax(-1) @ x

    seen = []

    @attend.kernel("sdpa", backward="autograd")
    def _(x):
        seen.append(x)
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)

    odd, even = (torch.randn(3, 2, 9, n, device=device) for n in (19, 24))
    for x in odd[..., :16], even[..., 1:17], even[..., 4:20]:
        torch.testing.assert_close(attend(x), (x @ x.mT / 4).softmax(-1) @ x)
    assert [x.stride(2) for x in seen] == [16, 16, 24]

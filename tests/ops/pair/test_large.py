"""A pair of 3,000 tokens and width 128. Its projections pass 2^31 elements, and a batch of two does."""

import pytest
import torch

import opsreg
from opsreg import ops
from opsreg.nn import TriangleMultiplication

pytestmark = [pytest.mark.gpu, pytest.mark.full, pytest.mark.xdist_group("large")]
N, LAST = 3000, slice(-4, None)


@pytest.fixture(autouse=True)
def _roomy():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 52 * 2**30:
        pytest.skip("needs 52 GiB of free GPU memory")
    yield
    torch.cuda.empty_cache()


def leaf(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)


def assert_accurate(got, formula, *args):
    """`formula` gives what `got` lists, from arguments of any precision."""
    with opsreg.pin("reference"):
        rounded, exact = (
            formula(*(x.detach().to(dtype).requires_grad_() for x in args))
            for dtype in (torch.bfloat16, torch.float64)
        )
    for three in zip(got, rounded, exact, strict=True):
        opsreg.testing.assert_accurate(*three)


@pytest.mark.parametrize("direction", ["outgoing", "incoming"])
def test_multiplication_is_right_in_its_last_rows(direction):
    model, x = (
        TriangleMultiplication(128, direction=direction).cuda().bfloat16(),
        leaf(2, N, N, 128),
    )
    with opsreg.pin("triton"):
        corner = model(x)[1, LAST, LAST]
        (grad,) = torch.autograd.grad(corner.sum(), x)

    def edge(pair):
        """All that the corner depends on, as [4, N, 128]."""
        return pair[1, LAST] if direction == "outgoing" else pair[1, :, LAST].transpose(0, 1)

    def formula(rows):
        m = TriangleMultiplication(128).to(rows)
        m.load_state_dict(model.state_dict())
        y = m.norm_in(rows)
        a, b = (m.p_in(y) * m.g_in(y).sigmoid()).chunk(2, dim=-1)
        own = y[:, LAST] if direction == "outgoing" else y[:, LAST].transpose(0, 1)
        out = m.p_out(m.norm_out(torch.einsum("ikc,jkc->ijc", a, b))) * m.g_out(own).sigmoid()
        return out, *torch.autograd.grad(out.sum(), rows)

    assert_accurate([corner, edge(grad)], formula, edge(x))


def test_triangle_attention_is_right_in_its_last_rows():
    (q, k, v), bias = (leaf(2, N, 4, N, 32) for _ in range(3)), leaf(2, 4, N, N)

    def formula(*args):
        out = ops.triangle_attention(*args)[-1:, LAST]
        *grads, grad_bias = torch.autograd.grad(out.sum(), args)
        return out, *(grad[-1:, LAST] for grad in grads), grad_bias[-1:]

    with opsreg.pin("triton"):
        got = formula(q, k, v, bias)
    assert_accurate(got, formula, *(x[1:, LAST] for x in (q, k, v)), bias[1:])


def test_the_handoff_is_right_in_its_last_rows():
    pair, update, weight = leaf(2, N, N, 128), leaf(2, N, N, 128), leaf(16, 128)

    def formula(pair, update, weight):
        z, bias = ops.pair_update_bias(pair, update, weight)
        z, bias = z[-1:, LAST], bias[-1:, :, LAST]
        grad_pair, grad_weight = torch.autograd.grad(z.sum() + bias.sum(), (pair, weight))
        return z, bias, grad_pair[-1:, LAST], grad_weight

    with opsreg.pin("triton"):
        got = formula(pair, update, weight)
    assert_accurate(got, formula, pair[1:, LAST], update[1:, LAST], weight)

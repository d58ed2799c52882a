"""What masks and lengths mean, the same on every route."""

import math

import pytest
import torch
import torch.nn.functional as F

import opsreg
from opsreg import ops

pytestmark = pytest.mark.parametrize("route", ["reference", "triton"])


@pytest.fixture
def operands(device):
    """q, k, v and the bias, for 3 rows and 2 heads of 5 queries and 40 keys."""
    shapes = (1, 3, 2, 5, 8), (1, 3, 2, 40, 8), (1, 3, 2, 40, 8), (1, 2, 5, 40)
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def with_gradients(out, leaves):
    return out, *torch.autograd.grad(out.sin().sum(), leaves)


def test_a_row_that_is_masked_whole_gives_the_mean_of_its_values(route, routed, operands, device):
    mask = torch.rand(1, 3, 40, device=device) < 0.6
    mask[0, 1] = False
    q, k, v, bias = operands
    scores = (q @ k.mT / math.sqrt(8) + bias).masked_fill(~mask[:, :, None, None], -1e9)
    with routed(route):
        got = with_gradients(ops.triangle_attention(*operands, mask), operands)
    torch.testing.assert_close(got, with_gradients(scores.softmax(-1) @ v, operands))
    torch.testing.assert_close(got[0][0, 1], v[0, 1].mean(1, keepdim=True).expand(2, 5, 8))


def test_a_row_of_no_length_gives_zero_and_passes_no_gradient(route, routed, operands, device):
    lengths = torch.tensor([[0, -4, 99]], device=device)
    with routed(route):
        out, lse, greatest = ops.triangle_attention_aux(*operands, kv_lengths=lengths)
        _, *grads = with_gradients(out, operands)
    q, k, v, bias = operands
    scores = q[:, 2] @ k[:, 2].mT / math.sqrt(8) + bias
    whole = scores.softmax(-1) @ v[:, 2], scores.logsumexp(-1), scores.amax(-1)
    torch.testing.assert_close((out[:, 2], lse[:, 2], greatest[:, 2]), whole)
    torch.testing.assert_close(tuple(grads), with_gradients(whole[0], operands)[1:])
    assert not out[:, :2].any()
    assert torch.stack([lse, greatest])[:, :, :2].isneginf().all()


@pytest.mark.parametrize("by", ["mask", "kv_lengths"])
def test_nan_in_masked_keys_reaches_nothing(route, routed, operands, device, by):
    lengths = torch.tensor([[1, 33, 17]], device=device)
    mask = torch.arange(40, device=device) < lengths[..., None]
    given = {"mask": mask} if by == "mask" else {"kv_lengths": lengths}
    q, k, v, bias = operands
    poisoned = (x.where(mask[:, :, None, :, None], torch.nan) for x in (k, v))
    with routed(route):
        got = with_gradients(ops.triangle_attention(q, *poisoned, bias, **given), operands)
        clean = with_gradients(ops.triangle_attention(*operands, **given), operands)
    torch.testing.assert_close(got, clean, rtol=0, atol=0)


def test_a_sample_that_is_masked_whole_attends_as_if_unmasked(route, routed, operands, device):
    q, k, v, bias = operands
    mask = torch.ones(1, 3, 40, device=device)
    mask[0, 0], mask[0, 2, 7:] = 0, 0
    with routed(route):
        out = ops.pair_bias_attention(*(x.transpose(2, 3) for x in (q, k, v)), bias, mask)
    added = torch.stack([bias[0], bias[0], bias[0].masked_fill(mask[0, 2] == 0, -torch.inf)])
    expected = F.scaled_dot_product_attention(q[0], k[0], v[0], added)
    torch.testing.assert_close(out[0].transpose(1, 2), expected)


def test_mask_and_lengths_together_are_refused(route, operands, device):
    mask = torch.ones(1, 3, 40, device=device)
    with opsreg.pin(route), pytest.raises(ValueError, match="at most one may be"):
        ops.triangle_attention(*operands, mask, mask.sum(2).int())

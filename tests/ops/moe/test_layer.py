import pytest
import torch
import torch.nn.functional as F

from opsreg import ops

pytestmark = pytest.mark.parametrize("route", ["reference", "triton"])


def test_a_tie_goes_to_the_lower_expert_and_nan_still_picks_real_ones(route, routed, device):
    logits = torch.tensor(
        [[0.0, 2, 0, 2, 2], [-torch.inf, 1, -torch.inf, 0, -torch.inf], [0, 1, torch.nan, 3, 2]]
    )
    with routed(route):
        weights, indices = ops.topk_softmax(logits.to(device), 4)
    assert indices.tolist() == [[1, 3, 4, 0], [1, 3, 0, 2], [2, 3, 4, 1]]
    expected = logits.softmax(1).gather(1, indices.long().cpu())
    torch.testing.assert_close(weights.cpu(), expected, equal_nan=True)


def test_permuting_is_stable_and_drops_choices_of_no_expert(route, routed, device):
    x, indices = torch.tensor([[1.0], [2], [3]]), torch.tensor([[2, 0], [2**40, 2], [0, -1]])
    with routed(route):
        copies, rows, offs = ops.moe_permute(x.to(device), indices.to(device), 3)
        back = ops.moe_unpermute(copies, rows, torch.where(rows < 0, torch.nan, 0.5))
    assert copies[:, 0].tolist() == [1, 3, 1, 2, 0, 0]
    assert (rows.tolist(), offs.tolist()) == ([[2, 0], [-1, 3], [1, -1]], [2, 2, 4])
    assert back[:, 0].tolist() == [1, 1, 1.5]


def test_experts_are_a_loop_over_choices_that_skips_those_out_of_range(route, routed, device):
    shapes = (4, 6), (4, 2), (3, 10, 6), (3, 6, 5)
    x, weights, gate_up, down = leaves = [torch.randn(s, device=device) / 2 for s in shapes]
    gate_up[1], down[1] = torch.nan, torch.nan
    indices = torch.tensor([[0, 2], [3, 2], [-1, 2**31 + 1], [0, 0]], device=device)

    def with_gradients(out):
        return out, *torch.autograd.grad(out.sin().sum(), leaves)

    def expert(t, c, e):
        gate, up = (gate_up[e] @ x[t]).chunk(2)
        return weights[t, c] * down[e] @ (F.silu(gate) * up)

    [leaf.requires_grad_() for leaf in leaves]
    sums = [
        sum((expert(t, c, e) for c, e in enumerate(row) if 0 <= e < 3), x.new_zeros(6))
        for t, row in enumerate(indices.tolist())
    ]
    with routed(route):
        got = with_gradients(ops.moe_experts(x, indices, weights, gate_up, down))
    torch.testing.assert_close(got, with_gradients(torch.stack(sums)))


@pytest.mark.parametrize(("tokens", "count"), [(1, 4), (128, 4), (129, 6)])
def test_a_step_makes_fewer_launches_whatever_its_experts(route, routed, device, tokens, count):
    shapes = (tokens, 6), (tokens, 4), (20, 10, 6), (20, 6, 5)
    x, weights, gate_up, down = (torch.randn(s, device=device) / 2 for s in shapes)
    indices = torch.randint(-1, 21, (tokens, 4), device=device)
    indices[:, 0], indices[::3, 1], indices[::5, 2] = 7, 7, 2**32 + 7
    is_real = (indices >= 0) & (indices < 20)
    weights[~is_real] = torch.nan
    own = indices.clamp(0, 19)
    gate, up = torch.einsum("tcnd,td->tcn", gate_up[own], x).chunk(2, 2)
    parts = torch.einsum("tcdn,tcn,tc->tcd", down[own], F.silu(gate) * up, weights)
    with routed(route) as launches:
        got = ops.moe_experts(x, indices, weights, gate_up, down)
    torch.testing.assert_close(got, parts.where(is_real[..., None], 0).sum(1))
    assert route == "reference" or len(launches) == count

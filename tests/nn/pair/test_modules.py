"""The modules against plain formulas that read Boltz's and OpenFold's keys."""

import pytest
import torch
import torch.nn.functional as F

import opsreg
from opsreg.nn import PairBiasAttention, PairformerBlock, TriangleAttention, TriangleMultiplication


class Layers(dict):
    """A state_dict of random layers. A norm's shape has one size, and a `+` gives a layer a bias."""

    def __init__(self, prefix="", **shapes):
        for name, shape in shapes.items():
            key = prefix + name.rstrip("+")
            self[f"{key}.weight"] = torch.randn(shape, dtype=torch.float64) / 2
            if len(shape) == 1 or name.endswith("+"):
                self[f"{key}.bias"] = torch.randn(shape[0], dtype=torch.float64)

    def __call__(self, name, x):
        weight, bias = self[f"{name}.weight"], self.get(f"{name}.bias")
        if weight.ndim == 1:
            return F.layer_norm(x, weight.shape, weight, bias)
        return F.linear(x, weight, bias)


def loaded(module, state):
    module.double().load_state_dict(state)
    return module.eval()


@pytest.fixture
def pair():
    return torch.randn(2, 5, 5, 6, dtype=torch.float64), (torch.rand(2, 5, 5) < 0.7).double()


@pytest.mark.parametrize("fused", [False, True])
def test_multiplication_loads_either_of_openfolds_layouts(pair, fused):
    sides = ("ab",) if fused else ("a", "b")
    shapes = {f"linear_{s}_{kind}+": (4 * len(s), 6) for s in sides for kind in "pg"}
    shapes |= {"layer_norm_in": (6,), "layer_norm_out": (4,), "linear_z+": (6, 4)}
    layer, (x, mask) = Layers(**shapes, **{"linear_g+": (6, 6)}), pair
    y = layer("layer_norm_in", x)
    gated = [layer(f"linear_{s}_p", y) * layer(f"linear_{s}_g", y).sigmoid() for s in sides]
    t = torch.einsum("bkic,bkjc->bijc", *(torch.cat(gated, 3) * mask[..., None]).chunk(2, 3))
    expected = layer("linear_z", layer("layer_norm_out", t)) * layer("linear_g", y).sigmoid()
    module = loaded(TriangleMultiplication(6, 4, direction="incoming", bias=True), layer)
    torch.testing.assert_close(module(x, mask), expected)


def test_half_of_a_stacked_layer_is_reported_by_its_own_name():
    state = TriangleMultiplication(6).state_dict()
    state["linear_a_p.weight"] = state.pop("p_in.weight")[:6]
    with pytest.raises(RuntimeError, match=r"(?s)Missing.*p_in\.weight.*Unexpected.*linear_a_p"):
        TriangleMultiplication(6).load_state_dict(state)


@pytest.mark.parametrize(("node", "plus"), [("starting", ""), ("ending", "+")])
def test_triangle_attention_loads_boltzs_and_openfolds_keys(pair, node, plus):
    shapes = {f"mha.linear_{name}": (8, 6) for name in ("q", "k", "v", f"g{plus}")}
    layer = Layers(layer_norm=(6,), linear=(2, 6), **shapes, **{f"mha.linear_o{plus}": (6, 8)})
    turn = (lambda x: x.transpose(1, 2)) if node == "ending" else (lambda x: x)
    y = layer("layer_norm", turn(pair[0]))
    q, k, v, g = (layer(f"mha.linear_{name}", y).unflatten(3, (2, 4)) for name in "qkvg")
    scores = torch.einsum("bniha,bnjha->bnijh", q, k) / 2 + layer("linear", y)[:, None]
    weights = scores.masked_fill(turn(pair[1])[:, :, None, :, None] == 0, -1e9).softmax(3)
    out = g.sigmoid() * torch.einsum("bnijh,bnjha->bniha", weights, v)
    module = loaded(TriangleAttention(6, 2, 4, node=node, bias=bool(plus)), layer)
    torch.testing.assert_close(module(*pair), turn(layer("mha.linear_o", out.flatten(3))))
    torch.testing.assert_close(module(pair[0][0], pair[1][0]), module(*pair)[0])


def test_pair_bias_attention_loads_boltzs_keys_and_shares_a_pair_among_samples(pair):
    shapes = {f"proj_{name}": (8, 8) for name in ("q+", "k", "v", "g", "o")}
    layer = Layers(norm_s=(8,), **shapes, **{"proj_z.0": (6,), "proj_z.1": (2, 6)})
    single, mask = (
        torch.randn(6, 5, 8, dtype=torch.float64),
        torch.arange(5) < torch.tensor([[3], [5]]),
    )
    a = layer("norm_s", single)
    q, k, v, g = (layer(f"proj_{name}", a).unflatten(2, (2, 4)) for name in "qkvg")
    bias = layer("proj_z.1", layer("proj_z.0", pair[0])) - 1e6 * ~mask[:, None, :, None]
    scores = torch.einsum("biha,bjha->bijh", q, k) / 2 + bias.repeat_interleave(3, 0)
    out = g.sigmoid() * torch.einsum("bijh,bjha->biha", scores.softmax(2), v)
    module, expected = loaded(PairBiasAttention(8, 6, 2), layer), layer("proj_o", out.flatten(2))
    torch.testing.assert_close(module(single, pair[0], mask), expected)
    cache, by_sample = module.project(pair[0]), mask.repeat_interleave(3, 0)
    torch.testing.assert_close(module(single, cache, by_sample, cached=True), expected)


def test_a_block_loads_boltz_2s_name_for_the_singles_norm():
    first, second = (PairformerBlock(8, 6, 2) for _ in range(2))
    torch.nn.init.normal_(first.attention.norm_s.weight)
    second.load_state_dict(
        {k.replace("attention.norm_s", "pre_norm_s"): x for k, x in first.state_dict().items()}
    )
    torch.testing.assert_close(second.state_dict(), first.state_dict())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TriangleMultiplication(4, direction="out"), "direction is 'out'"),
        (lambda: TriangleAttention(4, node="start"), "node is 'start'"),
        (lambda: TriangleAttention(4)(torch.ones(3, 3, 5)), r"x has shape \[3, 3, 5\]"),
        (lambda: PairBiasAttention(10, 4, 3), "heads is 3, but without head_width must divide 10"),
        (lambda: PairformerBlock(16, 4, dropout=2), "dropout is 2"),
        (lambda: PairformerBlock(16, 4)(torch.ones(1, 3, 16), torch.ones(1, 2, 2, 4)), "pair has"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(opsreg.ArgumentError, match=message):
        call()

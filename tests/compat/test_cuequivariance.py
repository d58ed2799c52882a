"""The golden cases cover the three public functions. Here the other entry points are held to them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opsreg
from opsreg.compat import cuequivariance as cue


@pytest.fixture
def given(device):
    """For 2 heads of 8, a single of width 12 and a pair of width 10, under RMS norms."""
    shapes = {"single_repr": (4, 5, 12), "pair_repr": (2, 5, 5, 10), "w_proj_o": (12, 16)}
    shapes |= {f"w_proj_{name}": (16, 12) for name in "qkvg"}
    shapes |= {"w_ln_a": (12,), "b_proj_q": (16,), "w_proj_z": (2, 10), "w_ln_z": (10,)}
    tensors = {name: torch.randn(shape, device=device) / 2 for name, shape in shapes.items()}
    mask = torch.tensor([[1.0, 1, 0, 1, 0], [1, 1, 1, 1, 1]], device=device)
    return tensors | {"mask": mask, "num_heads": 2, "b_ln_a": None, "norm_kind": "rms_norm"}


@pytest.mark.parametrize("route", ["reference", "triton"])
@pytest.mark.parametrize("norm_kind", ["layer_norm", "rms_norm"])
def test_the_handoff_equals_a_residual_and_then_attention(given, routed, route, norm_kind):
    given["norm_kind"], update = norm_kind, torch.randn_like(given["pair_repr"])
    with routed(route):
        pair, cache = cue.pair_update_finalize_masked_attention_bias(
            given["pair_repr"], update, given["mask"], given["w_ln_z"], given["w_proj_z"],
            norm_kind=norm_kind,
        )  # fmt: skip
        got = cue.attention_pair_bias_masked_cache(
            **given | {"pair_repr": cache}, is_cached_z_proj=True
        )
    kept = given["mask"][:, :, None, None] * given["mask"][:, None, :, None]
    assert torch.equal(pair, (given["pair_repr"] + update) * kept)
    torch.testing.assert_close(got, cue.attention_pair_bias(**given | {"pair_repr": pair}))


def test_a_normalised_pair_takes_a_mask_for_each_query(given):
    pair, weight = given["pair_repr"], given["w_proj_z"]
    mask = pair[..., 0] > 0
    expected = F.linear(pair, weight).permute(0, 3, 1, 2).masked_fill(~mask[:, None], -30)
    got = cue.attention_pair_bias_mask_from_normalized(pair, weight, None, mask, mask_value=-30)
    torch.testing.assert_close(got, expected)


def test_packed_weights_are_q_then_k_then_v(given):
    biases = torch.randn_like(given["b_proj_q"].repeat(3))
    given |= dict(zip(("b_proj_q", "b_proj_k", "b_proj_v"), biases.chunk(3), strict=True))
    expected = cue.attention_pair_bias(**given)
    weight, _ = (torch.cat([given.pop(f"{kind}_proj_{n}") for n in "qkv"]) for kind in "wb")
    got = cue.attention_pair_bias_packed(**given, w_proj_qkv=weight, b_proj_qkv=biases)
    torch.testing.assert_close(got, expected)


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(("kind", "factor"), [(nn.Linear, 1), (Doubling, 2)])
def test_a_norm_without_parameters_still_runs_and_a_layer_runs_as_written(given, kind, factor):
    def linear(name, kind=nn.Linear):
        module = kind(*given[f"w_proj_{name}"].shape[::-1], bias=False)
        module.weight = nn.Parameter(given[f"w_proj_{name}"])
        return module

    given["w_proj_qkv"] = torch.cat([given.pop(f"w_proj_{name}") for name in "qkv"])
    got = cue.attention_pair_bias_from_modules(
        *(given[name] for name in ("single_repr", "pair_repr", "mask")), num_heads=2,
        single_norm=nn.RMSNorm(12, 1e-5, False), pair_norm=nn.RMSNorm(10, 1e-5, False),
        qkv_proj=linear("qkv"), gate_proj=linear("g"), out_proj=linear("o"), pair_proj=linear("z", kind),
    )  # fmt: skip
    bare = dict.fromkeys(("w_ln_a", "w_ln_z", "b_proj_q")) | {
        "w_proj_z": factor * given["w_proj_z"]
    }
    torch.testing.assert_close(got, cue.attention_pair_bias(**given | bare)[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda g: {"w_proj_z": None}, "w_proj_z is required"),
        (lambda g: {"b_ln_a": g["w_ln_a"]}, "b_ln_a is given, but an RMS norm has no bias"),
        (lambda g: {"norm_kind": "batch_norm"}, "norm_kind is 'batch_norm'"),
        (lambda g: {"single_repr": g["single_repr"][:3]}, "batch is 3, no multiple of the pair's"),
        (lambda g: {"is_cached_z_proj": True}, "pair_repr has shape"),
        (lambda g: {"mask": g["mask"][:, :4]}, "mask has shape"),
    ],
)
def test_attentions_bad_input_is_a_value_error(given, change, message):
    with pytest.raises(ValueError, match=message):
        cue.attention_pair_bias(**given | change(given))


def test_split_parameters_are_stacked_with_a_first():
    x, split = torch.randn(4, 4, 6), {"b_g_bias": torch.randn(3)}
    split |= {f"{name}_weight": torch.randn(3, 6) for name in ("a_p", "a_g", "b_p", "b_g")}
    rest = {"p_out_weight": torch.randn(6, 3), "g_out_weight": torch.randn(6, 6)}
    stacked = cue.stack_triangle_parameters(**split)
    assert torch.equal(stacked["p_in_weight"][:3], split["a_p_weight"])
    torch.testing.assert_close(
        cue.triangle_multiplicative_update_split(x, "incoming", **split, **rest),
        cue.triangle_multiplicative_update(x, "incoming", **stacked, **rest),
    )
    with pytest.raises(ValueError, match="p_in_weight"):
        cue.triangle_multiplicative_update(x, **rest)
    with pytest.raises(ValueError, match="direction is 'up'"):
        cue.triangle_multiplicative_update(x, "up", **stacked, **rest)


def test_lengths_stand_for_a_right_padded_mask_with_or_without_a_batch():
    (q, k, v), bias = torch.randn(3, 2, 1, 3, 8), torch.randn(1, 1, 3, 3)
    mask = torch.tensor([[1.0, 1, 0], [1, 0, 0]])[:, None, None]
    lengths = cue.mask_to_kv_lengths(mask)
    assert (lengths.dtype, lengths.tolist()) == (torch.int32, [[[[[2]]], [[[1]]]]])
    got = cue.triangle_attention(q, k, v, bias, kv_lengths=lengths)
    expected = cue.triangle_attention(q[None], k[None], v[None], bias[None], mask[None])
    torch.testing.assert_close(got, expected)
    with pytest.raises(ValueError, match="row 0 of entry 0 has a valid key after the masked key 0"):
        cue.mask_to_kv_lengths(mask.flip(3))
    with pytest.raises(ValueError, match=r"must be \[B, N, 1, 1, K\]"):
        cue.mask_to_kv_lengths(mask[:, 0, 0])


def test_queries_answer_without_tensors_and_follow_pins():
    assert cue.triangle_multiplicative_update_route(3000, 512, device="sm90") == "triton"
    assert cue.triangle_attention_route(9, 4, 129, device="sm90", training=True) == "reference"
    for device, expected in ("sm80", True), ("cpu", False):
        sizes, options = (
            (1, 768, 768, 384, 12, 64, device),
            {"grad": False, "norm_kind": "rms_norm"},
        )
        assert cue.attention_pair_bias_shape_is_supported(*sizes, **options) == expected
    supported = cue.triangle_multiplicative_update_inference_shape_is_supported
    assert (supported(1, 9, 128, 512, "sm90"), supported(1, 9, 128, 513, "sm90")) == (True, False)
    route = cue.triangle_multiplicative_update_inference_route(2, 9, 128, 128, "sm90")
    assert (route.complete_fast_path, route.rows, route.padded_rows) == (True, 162, 512)
    with opsreg.pin("reference"):
        assert not supported(1, 9, 128, 128, "sm90")


def test_bfloat16_inputs_take_float32_weights(given):
    narrow = {name: given[name].bfloat16() for name in ("single_repr", "pair_repr")}
    got, expected = (cue.attention_pair_bias(**x)[0] for x in (given | narrow, given))
    torch.testing.assert_close(got, expected.bfloat16(), atol=0.1, rtol=0)
    weights = {
        f"{n}_weight": torch.randn(12 if "in" in n else 6, 6)
        for n in ("p_in", "g_in", "p_out", "g_out")
    }
    x = torch.randn(4, 4, 6).bfloat16()
    assert cue.triangle_multiplicative_update(x, **weights).dtype == torch.bfloat16


def test_a_row_of_length_0_has_statistics_of_0():
    q, lengths = torch.randn(1, 2, 1, 3, 8), torch.tensor([0, 3]).view(1, 2, 1, 1, 1)
    _, lse, _ = cue.triangle_attention(
        q, q, q, torch.randn(1, 1, 1, 3, 3), return_aux=True, kv_lengths=lengths
    )
    assert (lse[0, 0].tolist(), bool(lse[0, 1].all())) == ([[0, 0, 0]], True)

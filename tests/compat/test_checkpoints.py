import pytest
import torch

import opsreg
from opsreg.compat import meta, nvidia
from opsreg.nn import HSTUConfig, HSTURanker

LAYER = "_hstu_block._attention_layers.0."


def ranker():
    config = HSTUConfig.nvidia(width=6, heads=2, qk_width=1, v_width=1, divisor=9)
    return HSTURanker(config, layers=1, items=4, actions=2, max_len=9)


def checkpoint(**layer):
    shared = {"_input_layernorm_weight": torch.randn(6), "_input_layernorm_bias": torch.randn(6)}
    head = {"_mlp._mlp.0.weight": torch.randn(1, 6), "_mlp._mlp.0.bias": torch.randn(1)}
    return {LAYER + key: x for key, x in (shared | layer).items()} | head


def fused():
    return checkpoint(
        _linear_uvqk_weight=torch.randn(6, 8),
        _linear_uvqk_bias=torch.randn(8),
        _output_layernorm_weight=torch.randn(2),
        _output_layernorm_bias=torch.randn(2),
        _linear_proj_weight=torch.randn(2, 6),
    )


def test_nvidias_fused_layer_loads_as_it_is():
    model, state = ranker(), fused()
    nvidia.load_ranker(model, state)
    assert torch.equal(model.stack.layers[0].uvqk_weight, state[LAYER + "_linear_uvqk_weight"])
    assert torch.equal(model.head[0].bias, state["_mlp._mlp.0.bias"])


def test_nvidias_parallel_layer_is_reordered_from_head_by_head():
    model, columns, projection = ranker(), torch.arange(8.0), torch.randn(6, 2)
    layer = {
        "_linear_uvqk.weight": columns[:, None].expand(8, 6),
        "_linear_uvqk.bias": columns,
        "_output_ln_dropout_mul.weight": torch.randn(2),
        "_output_ln_dropout_mul.bias": torch.randn(2),
        "_linear_proj.weight": projection,
    }
    nvidia.load_ranker(model, checkpoint(**layer))
    loaded = model.stack.layers[0]
    assert loaded.uvqk_bias.tolist() == loaded.uvqk_weight[3].tolist() == [0, 4, 1, 5, 2, 6, 3, 7]
    assert torch.equal(loaded.output_weight, projection.T)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"_mlp._mlp.0.bias": torch.ones(3)}, r"bias has shape \[3\], but the model needs \[1\]"),
        ({"extra": torch.ones(1)}, "has extra, which the model has not"),
    ],
)
def test_a_mismatch_is_named_and_changes_nothing(change, message):
    model = ranker()
    before = {key: x.clone() for key, x in model.state_dict().items()}
    with pytest.raises(opsreg.ArgumentError, match=message):
        nvidia.load_ranker(model, fused() | change)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_metas_switches_are_accepted_and_change_nothing():
    stack = meta.STUStack(
        [meta.STULayer(meta.STULayerConfig(8, 1, 4, 4), is_inference=True)]
    ).eval()
    args = torch.randn(5, 8), torch.tensor([5]), torch.tensor([0, 5]), 5, None
    before = stack(*args)
    stack.set_hammer_kernel(meta.HammerKernel.CUDA)
    assert stack._stu_layers[0].hammer_kernel() is meta.HammerKernel.CUDA
    assert torch.equal(stack(*args), before)
    with pytest.raises(opsreg.ArgumentError, match="there is no cache"):
        stack.cached_forward(torch.randn(1, 8), None)

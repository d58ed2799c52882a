import copy

import pytest
import torch

import opsreg
from opsreg.compat import fbgemm, meta, nvidia
from opsreg.nn import HSTUConfig, HSTURanker

LAYER = "_hstu_block._attention_layers.0."
TABLES = "_embedding_collection._{}_parallel_embedding_collection.embeddings.{}"


def ranker(**options):
    config = HSTUConfig.nvidia(width=6, heads=2, qk_width=1, v_width=1, divisor=9)
    return HSTURanker(config, layers=1, items=4, actions=2, max_len=9, **options)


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


def test_tensor_parallel_shards_of_a_wrapped_model_are_joined():
    norm = {f"_output_ln_dropout_mul.{name}": torch.randn(2) for name in ("weight", "bias")}
    layer = {"_linear_uvqk.weight": torch.randn(8, 6), "_linear_uvqk.bias": torch.randn(8)}
    whole = checkpoint(**layer, **norm, **{"_linear_proj.weight": torch.randn(6, 2)})
    ranks = [
        {
            f"module.{k}": x.chunk(2, int("proj" in k))[n] if "_linear_" in k else x
            for k, x in whole.items()
        }
        for n in (0, 1, 0, 1)
    ]
    expected = copy.deepcopy(model := ranker())
    nvidia.load_ranker(expected, whole)
    nvidia.load_ranker(model, ranks)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    for bad, message in (ranks[0], "one of 2 tensor-parallel shards"), (ranks[::2], "no shards"):
        with pytest.raises(opsreg.ArgumentError, match=message):
            nvidia.load_ranker(model, bad)


def test_id_tables_are_loaded_or_named():
    model, rows = ranker(contexts=3), torch.randn(5, 6)
    state = fused() | {TABLES.format("data", "age/action_weights/sex_weights"): rows.flatten()}
    state[TABLES.format("model", "item.weight")] = torch.empty(2, 1)
    with pytest.raises(opsreg.ArgumentError, match="say in tables= where 'age' goes"):
        nvidia.load_ranker(model, state)
    contexts = model.contexts.weight
    nvidia.load_ranker(model, state, tables={"age": contexts[1:], "sex": contexts[:1]})
    assert torch.equal(torch.cat([contexts[1:], model.actions.weight, contexts[:1]]), rows)
    with pytest.raises(opsreg.ArgumentError, match="where 'item' goes"):
        nvidia.load_ranker(model, fused() | {TABLES.format("model", "item.weight"): rows})


def test_contexts_may_have_their_own_width_and_be_causal():
    model = ranker(contexts=4, context_width=3, disable_contextual_mask=True).eval()
    shapes = {"0.weight": (6, 3), "0.bias": (6,), "2.weight": (6, 6), "2.bias": (6,)}
    prefix = "_hstu_block._preprocessor._contextual_mlp._mlp."
    nvidia.load_ranker(model, fused() | {prefix + key: torch.randn(x) for key, x in shapes.items()})
    one, masks = torch.tensor([1]), []
    model.stack.register_forward_pre_hook(
        lambda _, args, given: masks.append(given["context_lengths"]), with_kwargs=True
    )
    request = one, one, one, one, one, one, one
    cached = opsreg.nn.HSTUUserCache(model, pages=1)(one, *request)
    torch.testing.assert_close(cached, model(*request))
    assert masks == [None]


@pytest.mark.parametrize(("kernel", "row"), [("PYTORCH", 3), ("TRITON", 9)])
def test_time_rows_stop_where_metas_kernel_stops_them(kernel, row):
    encoder = meta.HSTUPositionalEncoder(5, 9, 4, 0)
    encoder.set_hammer_kernel(meta.HammerKernel[kernel])
    offsets, times = torch.tensor([0, 2]), torch.tensor([0, 10**6])
    got = encoder(2, offsets.diff(), offsets, times, torch.zeros(2, 4), None)
    expected = encoder._position_embeddings_weight[2] + encoder._timestamp_embeddings_weight[row]
    torch.testing.assert_close(got[0], expected)


def test_fbgemms_arguments_may_be_named_matrices_or_tensors():
    offsets = fbgemm.asynchronous_complete_cumsum(t_in=torch.tensor([[2, 0, 3], [1, 4, 0]]).int())
    assert (offsets.tolist(), offsets.dtype) == ([[0, 2, 2, 5], [0, 1, 5, 5]], torch.int32)
    values = torch.randn(5, 2)
    padded = fbgemm.jagged_to_padded_dense(values, [offsets[0]], [offsets[0].diff().max()])
    assert torch.equal(fbgemm.dense_to_jagged(padded, [offsets[0]], offsets[0, -1])[0], values)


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

"""What users have stored must go on opening. A line here may gain optional parts, but never lose."""

import json
import zipfile

import pytest
import torch
from expecttest import assert_expected_inline
from safetensors import safe_open
from safetensors.torch import save_file

import opsreg
from opsreg.coverage import Finding, OpCall, Report, locks
from opsreg.coverage.results import MODES
from opsreg.export import manifest
from opsreg.export.building.describe import describe
from opsreg.export.building.tracing import for_inference, trace
from opsreg.export.program import portable
from opsreg.export.runtime.checks import Checks
from opsreg.kernels import tables
from opsreg.nn import (
    DynamicEmbedding,
    DynamicEmbeddingCollection,
    HSTUConfig,
    HSTURanker,
    HSTURetriever,
    HSTUUserCache,
)
from opsreg.registry.routing import Decision

SIZES = {"width": 6, "heads": 2, "qk_width": 1, "v_width": 2, "divisor": 4}


def test_the_schemas_that_exported_programs_name():
    ops = (getattr(opsreg.ops, name) for name in sorted(opsreg.ops.__all__))
    assert_expected_inline(
        "\n".join(str(op._overload._schema) for op in ops),
        """\
opsreg::embedding_gather(Tensor weight, Tensor slots, Tensor? offsets=None, *, Tensor? seeds=None, float bound=0., str opsreg_pins="") -> Tensor
opsreg::embedding_gather_cached(Tensor weight, Tensor cache, Tensor lines, Tensor slots, Tensor? offsets=None, *, Tensor? seeds=None, float bound=0., str opsreg_pins="") -> Tensor
opsreg::embedding_promote(Tensor(a0!) weight, Tensor(a1!) cache, Tensor(a2!) lines, Tensor(a3!) stamps, Tensor(a4!) clock, Tensor slots, *, Tensor(a6!)? state=None, Tensor(a7!)? cache_state=None, str opsreg_pins="") -> ()
opsreg::embedding_reset(Tensor(a0!) weight, Tensor slots, Tensor seeds, *, float bound, Tensor(a4!)? state=None, Tensor(a5!)? cache=None, Tensor(a6!)? cache_state=None, Tensor? lines=None, str opsreg_pins="") -> ()
opsreg::embedding_serve(Tensor keys, Tensor tags, Tensor rows, Tensor weight, Tensor rest, Tensor split, Tensor ids, Tensor buckets, Tensor? offsets=None, *, str opsreg_pins="") -> Tensor
opsreg::embedding_update(Tensor(a0!) weight, Tensor slots, Tensor grads, *, float lr, Tensor? sources=None, str optimizer="sgd", Tensor(a6!)? state=None, Tensor? step=None, float eps=1e-08, float beta1=0.90000000000000002, float beta2=0.999, Tensor? rounding_seed=None, Tensor(a12!)? cache=None, Tensor(a13!)? cache_state=None, Tensor? lines=None, str opsreg_pins="") -> ()
opsreg::grouped_mm(Tensor a, Tensor b, Tensor? offs=None, *, str opsreg_pins="") -> Tensor
opsreg::grouped_mm_fp8(Tensor a, Tensor a_scales, Tensor b, Tensor b_scales, Tensor offs, *, ScalarType out_dtype=15, str opsreg_pins="") -> Tensor
opsreg::hash_buckets(Tensor ids, Tensor bucket_offsets, Tensor? tables=None, *, str opsreg_pins="") -> Tensor
opsreg::hash_erase(Tensor(a0!) keys, Tensor(a1!) tags, Tensor ids, Tensor buckets, *, str opsreg_pins="") -> Tensor
opsreg::hash_find(Tensor keys, Tensor tags, Tensor ids, Tensor buckets, Tensor? rows=None, *, str opsreg_pins="") -> Tensor
opsreg::hash_insert(Tensor(a0!) keys, Tensor(a1!) tags, Tensor(a2!) scores, Tensor(a3!) losses, Tensor ids, Tensor buckets, Tensor? new_scores=None, Tensor? evicting=None, Tensor(a8!)? rows=None, Tensor(a9!)? sizes=None, Tensor? capacities=None, Tensor? bucket_tables=None, Tensor(a12!)? displaced=None, *, str opsreg_pins="") -> (Tensor, Tensor)
opsreg::hstu_attention(Tensor q, Tensor k, Tensor v, Tensor offsets, *, SymInt max_len, float alpha=1., SymInt divisor=1, Tensor? scale=None, Tensor? num_targets=None, SymInt context=0, Tensor? context_lengths=None, SymInt window=0, SymInt full_tail=0, SymInt? target_group=None, Tensor? position_bias=None, Tensor? time_bias=None, Tensor? timestamps=None, Tensor? query_timestamps=None, float dropout=0., str opsreg_pins="") -> Tensor
opsreg::hstu_attention_layer(Tensor x, Tensor offsets, Tensor uvqk_weight, Tensor output_weight, *, Tensor? uvqk_bias=None, Tensor? output_bias=None, Tensor? input_norm_weight=None, Tensor? input_norm_bias=None, Tensor? output_norm_weight=None, Tensor? output_norm_bias=None, Tensor? position_bias=None, Tensor? time_bias=None, SymInt heads, SymInt qk_width, SymInt v_width, SymInt max_len, float alpha=1., SymInt divisor=1, float eps=9.9999999999999995e-07, bool silu_all=False, bool group_norm=False, bool concat_u=False, str? concat_attention=None, float dropout=0., bool recompute=True, Tensor? num_targets=None, SymInt context=0, Tensor? context_lengths=None, SymInt window=0, SymInt? target_group=None, Tensor? timestamps=None, Tensor? query_timestamps=None, str opsreg_pins="") -> Tensor
opsreg::hstu_delta_attention(Tensor q, Tensor k, Tensor v, Tensor query_offsets, Tensor offsets, *, SymInt max_len, SymInt? max_queries=None, float alpha=1., SymInt divisor=1, Tensor? scale=None, Tensor? num_targets=None, SymInt context=0, Tensor? context_lengths=None, SymInt window=0, SymInt full_tail=0, SymInt? target_group=None, Tensor? position_bias=None, Tensor? time_bias=None, Tensor? timestamps=None, Tensor? query_timestamps=None, str opsreg_pins="") -> Tensor
opsreg::hstu_norm(Tensor x, Tensor weight, Tensor bias, *, float eps=1.0000000000000001e-05, bool swish=False, str opsreg_pins="") -> Tensor
opsreg::hstu_output(Tensor attention, Tensor u, Tensor residual, Tensor weight, Tensor? bias=None, Tensor? norm_weight=None, Tensor? norm_bias=None, *, float eps=9.9999999999999995e-07, SymInt? norm_groups=None, str activation="none", bool concat_u=False, str? concat_attention=None, float dropout=0., str opsreg_pins="") -> Tensor
opsreg::hstu_paged_attention(Tensor q, Tensor k, Tensor v, Tensor offsets, Tensor key_cache, Tensor value_cache, Tensor page_table, Tensor cached_lengths, *, SymInt max_len, float alpha=1., SymInt divisor=1, Tensor? num_targets=None, SymInt context=0, Tensor? context_lengths=None, SymInt window=0, SymInt? target_group=None, Tensor? position_bias=None, Tensor? time_bias=None, Tensor? timestamps=None, Tensor? query_timestamps=None, Tensor? time_cache=None, str opsreg_pins="") -> Tensor
opsreg::hstu_position_time(Tensor x, Tensor offsets, Tensor timestamps, Tensor position_table, Tensor time_table, Tensor? num_targets=None, *, float alpha=1., SymInt context=0, str time_buckets="sqrt", bool round_terms=False, str opsreg_pins="") -> Tensor
opsreg::hstu_uvqk(Tensor x, Tensor weight, Tensor? bias=None, Tensor? norm_weight=None, Tensor? norm_bias=None, *, SymInt heads, SymInt qk_width, SymInt v_width, float eps=9.9999999999999995e-07, bool silu_all=False, str opsreg_pins="") -> (Tensor, Tensor, Tensor, Tensor)
opsreg::jagged_bmm(Tensor values, Tensor offsets, Tensor weight, Tensor? bias=None, *, SymInt max_len, str opsreg_pins="") -> Tensor
opsreg::jagged_concat(Tensor left, Tensor right, Tensor left_offsets, Tensor right_offsets, *, str opsreg_pins="") -> Tensor
opsreg::jagged_from_padded(Tensor padded, Tensor offsets, SymInt rows, *, str opsreg_pins="") -> Tensor
opsreg::jagged_offsets(Tensor lengths, *, SymInt? total=None, str opsreg_pins="") -> Tensor
opsreg::jagged_split(Tensor values, Tensor left_offsets, Tensor right_offsets, SymInt left_rows, *, str opsreg_pins="") -> (Tensor, Tensor)
opsreg::jagged_to_padded(Tensor values, Tensor offsets, SymInt length, *, float fill=0., str opsreg_pins="") -> Tensor
opsreg::moe_experts(Tensor x, Tensor indices, Tensor weights, Tensor gate_up, Tensor down, *, str activation="silu", str opsreg_pins="") -> Tensor
opsreg::moe_experts_fp8(Tensor x, Tensor indices, Tensor weights, Tensor gate_up, Tensor gate_up_scales, Tensor down, Tensor down_scales, *, str activation="silu", str opsreg_pins="") -> Tensor
opsreg::moe_permute(Tensor x, Tensor indices, SymInt experts, *, str opsreg_pins="") -> (Tensor, Tensor, Tensor)
opsreg::moe_unpermute(Tensor x, Tensor rows, Tensor? weights=None, *, str opsreg_pins="") -> Tensor
opsreg::paged_attention(Tensor q, Tensor key_cache, Tensor value_cache, Tensor cu_seqlens_q, Tensor seqused_k, Tensor block_table, *, float? softmax_scale=None, bool causal=False, SymInt[]? window_size=None, float softcap=0., Tensor? alibi_slopes=None, Tensor? sinks=None, Tensor? k_scale=None, Tensor? v_scale=None, bool skip_missing_pages=False, str opsreg_pins="") -> Tensor
opsreg::paged_mla(Tensor q, Tensor q_rope, Tensor kv_cache, Tensor rope_cache, Tensor cu_seqlens_q, Tensor seqused_k, Tensor block_table, *, float softmax_scale, bool causal=False, Tensor? kv_scale=None, str opsreg_pins="") -> Tensor
opsreg::paged_write(Tensor(a0!) key_cache, Tensor(a1!) value_cache, Tensor k, Tensor v, Tensor slots, *, Tensor? k_scale=None, Tensor? v_scale=None, str opsreg_pins="") -> ()
opsreg::pair_bias(Tensor pair, Tensor weight, Tensor? bias=None, Tensor? norm_weight=None, Tensor? norm_bias=None, Tensor? mask=None, *, str? norm="layer_norm", float eps=1.0000000000000001e-05, float inf=1000000., str opsreg_pins="") -> Tensor
opsreg::pair_bias_attention(Tensor q, Tensor k, Tensor v, Tensor bias, Tensor? mask=None, *, float? scale=None, float inf=1000000., str opsreg_pins="") -> Tensor
opsreg::pair_update_bias(Tensor pair, Tensor update, Tensor weight, Tensor? bias=None, Tensor? norm_weight=None, Tensor? norm_bias=None, Tensor? mask=None, *, str? norm="layer_norm", float eps=1.0000000000000001e-05, float inf=1000000., str opsreg_pins="") -> (Tensor, Tensor)
opsreg::quantize_fp8(Tensor x, *, SymInt block_rows=1, str opsreg_pins="") -> (Tensor, Tensor)
opsreg::sampled_softmax(Tensor queries, Tensor items, Tensor positives, Tensor negatives, Tensor? log_q=None, *, float temperature=1., str opsreg_pins="") -> Tensor
opsreg::segmented_polynomial(Tensor[] inputs, str polynomial, str indexing, Tensor[] indices, SymInt[] rows, *, str opsreg_pins="") -> Tensor[]
opsreg::topk_items(Tensor queries, Tensor items, SymInt k, Tensor? scales=None, Tensor? bias=None, *, str opsreg_pins="") -> (Tensor, Tensor)
opsreg::topk_softmax(Tensor logits, SymInt k, *, bool renormalize=False, str opsreg_pins="") -> (Tensor, Tensor)
opsreg::triangle_attention(Tensor q, Tensor k, Tensor v, Tensor bias, Tensor? mask=None, Tensor? kv_lengths=None, *, float? scale=None, str opsreg_pins="") -> Tensor
opsreg::triangle_attention_aux(Tensor q, Tensor k, Tensor v, Tensor bias, Tensor? mask=None, Tensor? kv_lengths=None, *, float? scale=None, str opsreg_pins="") -> (Tensor, Tensor, Tensor)
opsreg::triangle_multiplication(Tensor x, Tensor? mask=None, *, Tensor p_in_weight, Tensor g_in_weight, Tensor p_out_weight, Tensor g_out_weight, Tensor? p_in_bias=None, Tensor? g_in_bias=None, Tensor? p_out_bias=None, Tensor? g_out_bias=None, Tensor? norm_in_weight=None, Tensor? norm_in_bias=None, Tensor? norm_out_weight=None, Tensor? norm_out_bias=None, str direction="outgoing", float eps=1.0000000000000001e-05, str? precision=None, str opsreg_pins="") -> Tensor
opsreg::triangle_multiplication_split(Tensor x, Tensor? mask=None, *, Tensor a_p_weight, Tensor a_g_weight, Tensor b_p_weight, Tensor b_g_weight, Tensor p_out_weight, Tensor g_out_weight, Tensor? a_p_bias=None, Tensor? a_g_bias=None, Tensor? b_p_bias=None, Tensor? b_g_bias=None, Tensor? p_out_bias=None, Tensor? g_out_bias=None, Tensor? norm_in_weight=None, Tensor? norm_in_bias=None, Tensor? norm_out_weight=None, Tensor? norm_out_bias=None, str direction="outgoing", float eps=1.0000000000000001e-05, str? precision=None, str opsreg_pins="") -> Tensor""",
    )


def test_the_keys_of_checkpoints():
    retriever = HSTURetriever(HSTUConfig.meta_research(**SIZES), layers=1, items=9, max_len=4)
    ranker = HSTURanker(
        HSTUConfig.meta_production(**SIZES), layers=1, items=9, actions=3, contexts=2, max_len=4,
        positions=4, embedding_width=5, head=(7, 2),
    )  # fmt: skip
    entries = [*retriever.state_dict().items(), *ranker.state_dict().items()]
    assert_expected_inline(
        "\n".join(f"{key} {list(x.shape)}" for key, x in entries),
        """\
items [10, 6]
positions [4, 6]
stack.layers.0.uvqk_weight [6, 12]
stack.layers.0.output_weight [4, 6]
stack.layers.0.output_bias [6]
stack.layers.0.position_bias [7]
stack.layers.0.time_bias [129]
items.weight [9, 5]
actions.weight [3, 5]
contexts.weight [2, 5]
positions.weight [4, 6]
item_mlp.0.weight [6, 5]
item_mlp.0.bias [6]
item_mlp.2.weight [6, 6]
item_mlp.2.bias [6]
context_mlp.0.weight [6, 5]
context_mlp.0.bias [6]
context_mlp.2.weight [6, 6]
context_mlp.2.bias [6]
stack.layers.0.uvqk_weight [6, 12]
stack.layers.0.output_weight [12, 6]
stack.layers.0.uvqk_bias [12]
stack.layers.0.input_norm_weight [6]
stack.layers.0.input_norm_bias [6]
stack.layers.0.output_norm_weight [4]
stack.layers.0.output_norm_bias [4]
head.0.weight [7, 6]
head.0.bias [7]
head.2.weight [2, 7]
head.2.bias [2]""",
    )


def test_the_keys_of_a_pairformers_checkpoint():
    state = opsreg.nn.PairformerBlock(4, 3, 2, triangle_heads=1, triangle_head_width=5).state_dict()
    twins = ("tri_mul_in", "tri_att_end", "transition_s")
    assert_expected_inline(
        "\n".join(
            f"{key} {list(x.shape)}" for key, x in state.items() if not key.startswith(twins)
        ),
        """\
attention.norm_s.weight [4]
attention.norm_s.bias [4]
attention.proj_q.weight [4, 4]
attention.proj_q.bias [4]
attention.proj_k.weight [4, 4]
attention.proj_v.weight [4, 4]
attention.proj_g.weight [4, 4]
attention.proj_z.0.weight [3]
attention.proj_z.0.bias [3]
attention.proj_z.1.weight [2, 3]
attention.proj_o.weight [4, 4]
tri_mul_out.norm_in.weight [3]
tri_mul_out.norm_in.bias [3]
tri_mul_out.p_in.weight [6, 3]
tri_mul_out.g_in.weight [6, 3]
tri_mul_out.norm_out.weight [3]
tri_mul_out.norm_out.bias [3]
tri_mul_out.p_out.weight [3, 3]
tri_mul_out.g_out.weight [3, 3]
tri_att_start.layer_norm.weight [3]
tri_att_start.layer_norm.bias [3]
tri_att_start.linear.weight [1, 3]
tri_att_start.mha.linear_q.weight [5, 3]
tri_att_start.mha.linear_k.weight [5, 3]
tri_att_start.mha.linear_v.weight [5, 3]
tri_att_start.mha.linear_g.weight [5, 3]
tri_att_start.mha.linear_o.weight [3, 5]
transition_z.norm.weight [3]
transition_z.norm.bias [3]
transition_z.fc1.weight [12, 3]
transition_z.fc2.weight [12, 3]
transition_z.fc3.weight [3, 12]""",
    )


@pytest.mark.parametrize("version", [2, 3])
def test_an_earlier_manifest(tmp_path, version):
    users = {"constant": 0, "factors": {"users": 1}}
    whole = {"input": "lengths", "kind": "sum", "axis": 0, "start": 0, "stop": None}
    plain = {"dtype": None, "device": None, "shape": [], "written": False, "role": None}
    fields = {
        "format": version,
        "checksum": "crc32:0badf00d",
        "torch_version": "2.11.0+cu130",
        "processor": "x86_64",
        "cpu_capability": "AVX512",
        "gpu": "sm90",
        "inputs": [
            {"name": "lengths", "dtype": "int64", "device": "cpu", "shape": [users], "written": False,
             "value": None, "role": "lengths"},
            plain | {"name": "fill", "value": {"float": "-inf"}},
        ],
        "ranges": {"users": [1, None]},
        "outputs": [{"name": "output", "dtype": "bfloat16", "shape": [users, None]}],
        "conditions": [{"text": "(users % 3) != 0", "tree": ["!=", ["%", "users", 3], 0]}],
        "rules": [{"terms": [[whole, 2]], "relation": "<=", "limit": {"constant": 9, "factors": {}},
                   "why": "max_len"}],
        "routes": [{"op": "opsreg::jagged_offsets", "route": "triton", "reason": "it is pinned"}],
        "weights": [{"name": "w", "dtype": "bfloat16", "shape": [2, 3], "strides": [1, 2],
                     "used": True, "tied_to": None}],
        "capturable": True,
        "paddable": ["users"],
        "verified": [{"users": 1}],
    }  # fmt: skip
    with zipfile.ZipFile(tmp_path / "model.pt2", "w") as archive:
        archive.writestr("model/extra/opsreg.json", json.dumps(fields))
    read = manifest.read(tmp_path / "model.pt2")
    for item in fields["inputs"]:
        item["keys"] = []
    assert {key: read.as_json()[key] for key in fields} == fields
    assert not read.joinable
    checks = Checks(read, 0)
    with pytest.raises(opsreg.ArgumentError, match=r"traced for \(users % 3\) != 0, but users = 3"):
        checks.sizes([torch.ones(3)])
    with pytest.raises(opsreg.ArgumentError, match=r"sum\(\) is 10, but must be at most 9"):
        checks.values([torch.tensor([4, 1])], {"users": 2})


def test_a_portable_programs_sizes_of_format_1(tmp_path):
    shapes = ({0: torch.export.Dim("n", max=9)},)
    program = torch.export.export(torch.nn.ReLU(), (torch.ones(3),), dynamic_shapes=shapes)
    sizes = {str(*program.range_constraints): {"name": "rows", "min": 2, "max": 9}}

    def restored(version):
        extra = {"opsreg_sizes.json": json.dumps({"format": version, "sizes": sizes})}
        torch.export.save(program, tmp_path / "program.pt2", extra_files=extra)
        return portable.restored(tmp_path / "program.pt2", torch.device("cpu"), {})

    (axes,) = restored(1)[2]
    assert (axes[0].__name__, axes[0].min, axes[0].max) == ("rows", 2, 9)
    with pytest.raises(opsreg.PackageError, match="has format 2, but this opsreg reads up to 1"):
        restored(2)


def test_the_inputs_of_a_scorer_of_format_1():
    config = HSTUConfig.nvidia(**SIZES, context=2)
    ranker = HSTURanker(config, layers=2, items=9, actions=3, contexts=5, max_len=20)
    scorer, args, shapes = HSTUUserCache(ranker, pages=1).example()
    with for_inference(scorer):
        inputs = describe(trace(scorer, args, shapes), {}).inputs
    assert_expected_inline(
        "\n".join(
            f"{x.name} {x.dtype or x.value} {', '.join(map(str, x.shape))}".strip() for x in inputs
        ),
        """\
limits_0 1
limits_1 20
limits_2 2
limits_3 9
limits_4 3
limits_5 5
keys_0 float32 pages, 64, 2, 1
keys_1 float32 pages, 64, 2, 1
values_0 float32 pages, 64, 2, 2
values_1 float32 pages, 64, 2, 2
page_table int64 users, 1
cached_lengths int64 users
item_ids int64 events
action_ids int64 events
lengths int64 users
candidate_ids int64 candidates
num_candidates int64 users
context_ids int64 contexts
context_lengths int64 users
whole_context_lengths int64 users""",
    )


def test_a_tuning_table_of_format_1(tmp_path):
    tile = {"held": 128, "step": 64, "warps": 8, "stages": 3, "peel": 1}
    rows = {"elements": 2048, "warps": 2}
    kernels = {
        f"hstu_attention.{name}": {"precision=16-bit width=128 bias=False long=True": tile}
        for name in ("forward", "grad_q", "grad_kv")
    }
    kernels |= {
        f"hstu_norm.{n}": {"bytes=2 width=512 gated=True": rows} for n in ("forward", "backward")
    }
    for name in ("jagged_concat", "jagged_repack", "hstu_position_time.forward"):
        kernels[name] = {"bytes=2 width=512": rows}
    product = {"rows": 128, "columns": 256, "depth": 64, "warps": 8, "stages": 4}
    kernels["linear_silu"] = {"keeping=True": product}
    pixels = {"pixels": 128, "warps": 4, "stages": 3}
    for name in ("input", "output"):
        stage = pixels | {"channels": 64, "depth": 64}
        kernels[f"triangle_multiplication.{name}"] = {"bytes=2 wide=True backward=False": stage}
    for name in ("forward", "backward"):
        kernels[f"pair_bias.{name}"] = {"bytes=2": pixels | {"columns": 128}}
    for name in ("forward", "grad_q", "grad_kv", "grad_bias"):
        group = {} if name == "grad_bias" else {"group": 2}
        tile = {"held": 64, "step": 32, "warps": 4, "stages": 3, **group}
        kernels[f"pair_attention.{name}"] = {"bytes=2 width=32 shared=True": tile}
    kernels["grouped_mm.outer"] = {"bytes=2": product}
    persistent = product | {"programs": 1, "tma": 1}
    kernels["grouped_mm.product"] = {"bytes=2 few=False gated=False": persistent}
    for name in ("paged_attention", "paged_mla"):
        tile = {"held": 64, "step": 64, "warps": 4, "stages": 3, "programs": 2}
        tile |= {"peel": 1, "lag": 1, "tma": 1}
        kernels[name] = {"bytes=2 width=128 few=False long_pages=True": tile}
    (tmp_path / "tuning.json").write_text(json.dumps({"format": 1, "targets": {"sm90": kernels}}))
    read = tables.read(tmp_path / "tuning.json")["sm90"]
    configs = {name: next(iter(entries.values())) for name, entries in read.items()}
    for name, entries in kernels.items():
        ((key, old),) = entries.items()
        assert list(read[name][key].values()) == [x for n, x in old.items() if n != "lag"]
    tiles = {name: (c.get("BLOCK_M"), c.get("BLOCK_N")) for name, c in configs.items()}
    assert tiles["hstu_attention.grad_q"] == tiles["hstu_attention.grad_kv"][::-1] == (128, 64)
    assert tiles["pair_attention.grad_q"] == tiles["pair_attention.grad_kv"][::-1] == (64, 32)
    assert tiles["linear_silu"] == (128, 256)
    assert configs["pair_bias.forward"] == {
        "BLOCK_P": 128,
        "BLOCK_C": 128,
        "num_warps": 4,
        "num_stages": 3,
    }


def test_a_lock_of_format_1(tmp_path):
    (tmp_path / "routes.lock").write_text("""{
  "format": 1,
  "target": "sm90",
  "train": false,
  "calls": [
    {"op": "opsreg::jagged_offsets", "module": "", "count": 1, "eager": "triton", "compile": "triton", "export": "triton"}
  ],
  "graph_breaks": [
    {"file": "model.py", "function": "forward", "code": "print(x)", "kind": "Failed to trace builtin operator"}
  ],
  "blockers": []
}
""")
    routes = dict.fromkeys(MODES, Decision("opsreg::jagged_offsets", "sm90", "triton", ""))
    printing = Finding(
        "model.py:3", "Failed to trace builtin operator: print", "", "forward", "print(x)"
    )
    report = Report(
        (OpCall("opsreg::jagged_offsets", "model.py:4", routes),), "sm90", graph_breaks=(printing,)
    )
    assert locks.regressions(locks.read(tmp_path / "routes.lock"), report) == []
    locks.write(tmp_path / "again.lock", locks.of(report))
    assert (tmp_path / "again.lock").read_text() == (tmp_path / "routes.lock").read_text()


def test_dynamic_tables_of_format_2():
    """The places, tags and first values follow from the hash and the layout."""
    tables = DynamicEmbeddingCollection(2, {"a": 256, "b": 384}, init_bound=1)
    tables.store.seed.fill_(7)
    tables(torch.tensor([0, -1, 2**63 - 1, 0, 12345]), torch.tensor([3, 2]))
    state = tables.state_dict()
    held = state["store.tags"] != 0
    lines = [f"{key} {str(x.dtype)[6:]}{list(x.shape)}" for key, x in state.items()]
    lines += [
        f"{name} {state[f'store.{name}'].tolist()}" for name in ("format", "names", "offsets")
    ]
    columns = (state[f"store.{name}"][held].tolist() for name in ("ids", "tags", "scores", "rows"))
    for place, *entry in zip(held.nonzero().tolist(), *columns, strict=True):
        lines.append(f"{place} {entry} {state['store.weight'][entry[-1], 0]:.5f}")
    assert_expected_inline(
        "\n".join(lines),
        """\
store.format int64[]
store.names int64[2]
store.eviction int64[]
store.rates float64[5]
store.seed int64[]
store.lookups int64[]
store.steps int64[]
store.offsets int64[3]
store.ids int64[10, 128]
store.tags int16[10, 128]
store.scores int64[10, 128]
store.rows int32[10, 128]
store.losses int64[10, 2]
store.weight float32[640, 2]
store.state float32[640, 1]
format 2
names [3904355907, 1908338681]
offsets [0, 4, 10]
[0, 0] [9223372036854775807, 28138, 4294967298, 0] -0.83159
[1, 0] [-1, 24353, 4294967297, 1] -0.48352
[6, 0] [0, 1, 4294967299, 2] 0.39587
[7, 0] [0, 1, 4294967296, 3] 0.70417
[9, 0] [12345, 12025, 4294967300, 4] -0.16213""",
    )


def test_a_distributed_checkpoint_of_format_1(tmp_path):
    (tmp_path / "tensors-4").mkdir()
    for rank in range(2):
        part = {"model.weight": torch.full((1, 3), rank + 1.0)}
        part |= {"optimizer.0.momentum_buffer": torch.full((1, 3), rank + 5.0)}
        offsets = json.dumps({key: {"saved_offsets": [rank, 0]} for key in part})
        name = f"tensors-4/shard-0000{rank + 1}-model-00001-of-00001.safetensors"
        save_file(part, tmp_path / name, {"DCP_SHARDING_INFO": offsets, "DCP_VERSION": "1.0"})
    groups = [{"params": [0], "lr": 0.5, "momentum": 0.9}]
    index = {"format": 1, "folder": "tensors-4", "shapes": {key: [2, 3] for key in part}}
    index |= {"optimizer": {"state": {"0": {}}, "groups": groups}, "extra": {"step": 4}}
    (tmp_path / "checkpoint.json").write_text(json.dumps(index))
    model = torch.nn.Linear(3, 2, bias=False)
    optimizer = torch.optim.SGD(model.parameters())
    assert opsreg.distributed.load(tmp_path, model, optimizer) == {"step": 4}
    assert model.weight[:, 0].tolist() == [1, 2]
    assert optimizer.state[model.weight]["momentum_buffer"][:, 0].tolist() == [5, 6]
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_a_delta_of_format_1(tmp_path, monkeypatch):
    monkeypatch.setattr("time.time_ns", lambda: 7)
    model = torch.nn.Sequential(DynamicEmbedding(2, 9, init_bound=0, optimizer="sgd", lr=1.0))
    model.register_buffer("scale", torch.ones(1))
    model[0].store.seed.fill_(5)
    model(torch.tensor([3, 4]))
    writer = opsreg.export.DeltaWriter(model)
    model(torch.tensor([-1])).sum().backward()
    model[0].step()
    model[0].erase(torch.tensor([4]))
    with safe_open(writer.write(tmp_path / "delta"), "pt") as file:
        tensors = [f"{name} {file.get_tensor(name).tolist()}" for name in sorted(file.keys())]
        assert_expected_inline(
            "\n".join([*tensors, *sorted(file.metadata().values())]),
            """\
dense/scale [1.0]
ids/0.store. [-1, 4]
rows/0.store. [[-1.0, -1.0]]
tables/0.store. [0, 0]
crc32:ab9716b1
{"format": 1, "written": 7, "changes": {"0.store.": {"names": [4129918790], "seed": 5, "since": 1, "until": 3, "digest": 5000227246129767722, "untouched": -6017734720061748724}}}""",
        )


def test_the_entries_of_admission_and_expiry():
    plain, state = (
        DynamicEmbedding(2, 9, **x).state_dict() for x in ({}, {"admit_after": 2, "max_age": 3})
    )
    added = (f"{key} {x.dtype}{list(x.shape)}" for key, x in state.items() if key not in plain)
    assert_expected_inline(
        "\n".join(added),
        """\
store.admit_after torch.int64[]
store.max_age torch.int64[]
store.last_steps torch.int32[128]
store.waiting_ids torch.int64[1, 128]
store.waiting_tags torch.int16[1, 128]
store.waiting_scores torch.int64[1, 128]""",
    )

"""Models with our attention and experts, against the same models with their own."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import opsreg
from opsreg.lowering import dispatch

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
SIZES |= {"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "num_key_value_heads": 4, "v_head_dim": 6}
LATENT |= {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8}
SPARSE = {"index_topk": 4, "index_head_dim": 16, "index_n_heads": 8}
MODELS = {
    "llama": {},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 8},
    "mixtral": EXPERTS,
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 20},
    "gpt_oss": {**EXPERTS, "sliding_window": 4},  # Sinks, biases, and a gate of its own.
    "deepseek_v32": SPARSE | LATENT,
}
LEFT = torch.tensor([[1] * 9, [0] * 5 + [1] * 4])


@pytest.fixture(autouse=True)
def _registered():
    opsreg.compat.transformers.register()


def twins(kind, device, **options):
    """A random model on our implementations, and the same on its eager ones."""
    config = AutoConfig.for_model(kind, **SIZES | MODELS[kind] | options)
    ours, theirs = (
        AutoModelForCausalLM.from_config(
            copy.deepcopy(config), attn_implementation=name, experts_implementation=name
        )
        for name in ("opsreg", "eager")
    )
    for name, parameter in theirs.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.2)
    ours.load_state_dict(theirs.state_dict())
    return ours.to(device).eval(), theirs.to(device).eval()


def tokens(mask, device):
    ids = torch.randint(2, 50, mask.shape) * mask
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


@contextlib.contextmanager
def ops_called():
    names, run = [], dispatch.run

    def listing(entry, arguments):
        names.append(entry.name.removeprefix("opsreg::"))
        return run(entry, arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "run", listing)
        yield names


def generated(model, given, **options):
    out = model.generate(
        **given, do_sample=False, output_logits=True, return_dict_in_generate=True, **options
    )
    return out.sequences, torch.stack(out.logits)


@pytest.mark.parametrize(
    ("kind", "cache", "route"),
    [
        ("llama", "static", "reference"),
        ("gemma2", "dynamic", "triton"),
        ("qwen3_moe", "dynamic", "triton"),
        ("gpt_oss", "dynamic", "triton"),
        ("gpt_oss", "static", "reference"),
    ],
)
def test_a_left_padded_batch_generates_the_same(kind, cache, route, routed, device):
    (ours, theirs), given = twins(kind, device), tokens(LEFT, device)
    options = {"max_new_tokens": 3, "cache_implementation": cache, "disable_compile": True}
    with routed(route), ops_called() as names:
        got = generated(ours, given, **options)
    assert names.count("paged_attention") == 3 * 2
    torch.testing.assert_close(got, generated(theirs, given, **options), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "mask",
    [torch.ones(2, 9, dtype=torch.long), LEFT.flip(1), torch.tensor([[1, 1, 0, 0, 1, 1, 0, 1, 1]])],
    ids=["none", "right", "holes"],
)
@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
@torch.no_grad()
def test_any_other_padding_gives_the_same_logits_even_where_it_pads(kind, mask, device):
    (ours, theirs), given = twins(kind, device), tokens(mask, device)
    with ops_called() as names:
        got = ours(**given).logits
    assert names.count("paged_attention") == 2
    torch.testing.assert_close(got, theirs(**given).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss", "qwen3_moe"])
@torch.no_grad()
def test_neither_prefill_nor_decode_reads_a_value_on_the_host(kind):
    """Tensors on the meta device have none."""
    model, mask = twins(kind, "cpu")[0].to("meta"), LEFT.to("meta")
    cache = transformers.DynamicCache(config=model.config)
    with ops_called() as names:
        for seen, new in ((8, 8), (9, 1)):
            model(mask[:, :new], mask[:, :seen], None, cache)
    assert names.count("paged_attention") == 2 * 2


@torch.no_grad()
def test_a_mask_that_is_changed_after_it_is_made_is_followed():
    make, (q, k, v) = transformers.AttentionMaskInterface()["opsreg"], torch.randn(3, 2, 2, 9, 8)
    sizes = {"batch_size": 2, "q_length": 9, "kv_length": 9}
    mask = make(AutoConfig.for_model("llama"), attention_mask=LEFT.flip(1).bool(), **sizes)
    mask[:, :, 5:, 2] = False
    got, _ = transformers.AttentionInterface()["opsreg"](torch.nn.Module(), q, k, v, mask)
    torch.testing.assert_close(got, F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2))


def batched(model, prompts, new):
    """With so few tokens to a step that prompts are cut, and mixed with decoding."""
    generation = transformers.GenerationConfig(max_new_tokens=new, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(num_blocks=24, max_batch_tokens=16)
    with ops_called() as names:
        results = model.generate_batch(prompts, generation, batching, progress_bar=False)
    assert len(results) == len(prompts)
    return {tuple(x.prompt_ids): x.generated_tokens for x in results.values()}, names


def one_by_one(model, prompts, new):
    options = {"max_new_tokens": new, "do_sample": False, "eos_token_id": -1}
    texts = (model.generate(torch.tensor([x], device=model.device), **options) for x in prompts)
    return {tuple(x): text[0, len(x) :].tolist() for x, text in zip(prompts, texts, strict=True)}


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss"])
def test_continuous_batching_gives_the_tokens_of_each_prompt_alone(kind, device):
    ours, theirs = twins(kind, device)
    prompts = [torch.randint(2, 50, (n,)).tolist() for n in (21, 3, 70, 9)]
    got, names = batched(ours, prompts, 5)
    assert "paged_attention" in names
    assert ("paged_write" in names) == (kind == "llama" and device == "cuda")
    assert got == one_by_one(theirs, prompts, 5)
    assert ours.config._attn_implementation == "opsreg"


def test_a_step_with_a_block_table_writes_its_keys_and_reads_them_in_place():
    """Transformers takes this path only on a GPU. The second sequence is its padding."""
    (q, k, v), caches = torch.randn(3, 1, 2, 2, 8), torch.randn(2, 5, 4, 2, 8)
    before, table = caches.clone(), torch.tensor([[3, 1], [-1, -1]])
    step = {"cu_seq_lens_q": torch.tensor([0, 1, 1]), "cu_seq_lens_k": torch.tensor([0, 6, 6])}
    got, _ = attended(
        q, k, v, read_index=[], block_table=table, k_cache=caches[0], v_cache=caches[1], **step
    )
    before[:, 1, 1] = torch.stack([k, v])[:, 0, :, 0]
    keys, values = before[:, [3, 1]].flatten(1, 2)[:, :6].transpose(1, 2)
    expected = F.scaled_dot_product_attention(q[0, :, :1], keys, values)
    torch.testing.assert_close((caches, got[0, 0]), (before, expected[:, 0]))


@pytest.mark.parametrize("limit", [None, 0.5])
@torch.no_grad()
def test_fp8_experts_are_their_weights_times_their_scales(limit):
    from transformers.integrations import finegrained_fp8 as fp8

    sizes = SIZES | EXPERTS | {"hidden_size": 256, "intermediate_size": 128}
    module = fp8.FP8Experts(
        AutoConfig.for_model("mixtral", **sizes, swiglu_limit=limit), (128, 128)
    )
    whole = {
        name: torch.randn(getattr(module, name).shape) / 12
        for name in ("gate_up_proj", "down_proj")
    }
    for name, weight in whole.items():
        rounded = opsreg.ops.quantize_fp8(weight, block_rows=128)
        getattr(module, name).data, getattr(module, f"{name}_scale_inv").data = rounded
    x, indices, weights = torch.randn(7, 256), torch.randint(5, (7, 2)), torch.rand(7, 2)
    got = fp8.ALL_FP8_EXPERTS_FUNCTIONS["opsreg"](module, x, indices, weights)
    inner = module._apply_gate(torch.einsum("tkod,td->tko", whole["gate_up_proj"][indices], x))
    expected = torch.einsum("tkdi,tki,tk->td", whole["down_proj"][indices], inner, weights)
    assert 0.01 < (got - expected).norm() / expected.norm() < 0.09  # Four roundings to 4 bits.
    module.activation_scheme = "static"
    with pytest.raises(opsreg.ArgumentError, match=r"'static'.*but opsreg needs"):
        fp8.ALL_FP8_EXPERTS_FUNCTIONS["opsreg"](module, x, indices, weights)


def test_sparse_attention_decodes_on_the_keys_that_it_chose(on_kernels, device):
    (ours, theirs), given = twins("deepseek_v32", device), tokens(LEFT, device)
    with on_kernels(), ops_called() as names:
        got = generated(ours, given, max_new_tokens=3)
    assert names.count("paged_attention") == 2 * 2
    expected = generated(theirs, given, max_new_tokens=3)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


def attended(q, k, v, **options):
    return transformers.AttentionInterface()["opsreg"](torch.nn.Module(), q, k, v, None, **options)


def test_sparse_indices_are_followed_where_the_mask_leaves_them_out():
    q, (k, v) = torch.randn(1, 2, 1, 8), torch.randn(2, 1, 2, 6, 8)
    got, _ = attended(q, k, v, indices=torch.tensor([[[4, -1, 1]]]))
    expected = F.scaled_dot_product_attention(q, k[:, :, [4, 1]], v[:, :, [4, 1]])
    torch.testing.assert_close(got, expected.transpose(1, 2))


def test_a_bias_beside_sparse_indices_is_not_taken_for_a_mask():
    q, (k, v), bias = torch.randn(1, 2, 1, 8), torch.randn(2, 1, 2, 6, 8), torch.rand(1, 1, 1, 6)
    with pytest.raises(RuntimeError, match="a mask may only hide keys"):
        transformers.AttentionInterface()["opsreg"](
            torch.nn.Module(), q, k, v, bias, indices=torch.tensor([[[4, 1]]])
        )


@pytest.mark.parametrize("name", ["indices", "block_indices"])
def test_what_no_mask_says_is_refused(name):
    with pytest.raises(opsreg.ArgumentError, match=f"{name}.*attn_implementation='sdpa'"):
        attended(*torch.randn(3, 1, 2, 4, 8), **{name: torch.zeros(1, 2, 4, 3, dtype=torch.long)})


@torch.no_grad()
def test_packed_sequences_do_not_see_each_other(device):
    ours, theirs = twins("gemma2", device)
    given = {
        "input_ids": torch.randint(50, (1, 7)),
        "position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3]]),
    }
    logits = (
        model(**{n: x.to(device) for n, x in given.items()}, use_cache=False).logits
        for model in (ours, theirs)
    )
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "op"),
    [("mixtral", "moe_experts"), ("qwen3_moe", "moe_experts"), ("gpt_oss", "grouped_mm")],
)
def test_experts_match_in_logits_and_gradients(kind, op, on_kernels, device):
    (ours, theirs), given = twins(kind, device), tokens(LEFT, device)

    def results(model):
        logits = model(**given).logits[given["attention_mask"].bool()]
        return logits, *torch.autograd.grad(logits.sin().mean(), [*model.parameters()])

    with on_kernels(), ops_called() as names:
        got = results(ours)
    assert op in names
    torch.testing.assert_close(got, results(theirs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("activation", ["silu", "gelu_pytorch_tanh", "relu"])
def test_the_references_are_transformers_experts(activation):
    ours, theirs = (
        model.model.layers[0].mlp.experts
        for model in twins("mixtral", "cpu", hidden_act=activation)
    )
    args = torch.randn(7, 32), torch.randint(5, (7, 2)), torch.rand(7, 2)
    with opsreg.pin("reference"), ops_called() as names:
        torch.testing.assert_close(ours(*args), theirs(*args))
    assert ("moe_experts" in names) == (activation != "relu")


@torch.no_grad()
def test_a_model_that_adds_its_mask_itself_gets_an_additive_one():
    config = AutoConfig.for_model(
        "bloom", vocab_size=50, hidden_size=16, n_head=2, initializer_range=0.3
    )
    model, given = AutoModelForCausalLM.from_config(config).eval(), tokens(LEFT, "cpu")
    expected = model(**given).logits
    model.config._attn_implementation = "opsreg"
    torch.testing.assert_close(model(**given).logits, expected)


@torch.no_grad()
def test_a_step_from_a_static_cache_compiles_whole_on_our_ops(traced):
    (ours, theirs), given = twins("qwen3_moe", "cpu"), tokens(LEFT, "cpu")

    def last_logits(model, step):
        cache = transformers.StaticCache(model.config, max_cache_len=12)
        model(given["input_ids"][:, :-1], LEFT[:, :-1], past_key_values=cache)
        return step(given["input_ids"][:, -1:], LEFT, past_key_values=cache).logits

    expected = last_logits(theirs, theirs)
    with ops_called() as names:
        got = last_logits(ours, traced(ours))
    assert names.count("paged_attention") > 2 < names.count("moe_experts")  # The prefill has two.
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


@pytest.fixture
def smol(device):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
        model = AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation="opsreg"
        )
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    return model.to(device), tokenizer


PROMPTS = ["The capital of France is", "Write a function that adds two numbers in Python:", "Hi"]


def test_a_trained_model_writes_the_same_text_in_continuous_batches(smol):
    model, prompts = smol[0], smol[1](PROMPTS).input_ids
    got, names = batched(model, prompts, 12)
    assert "paged_attention" in names
    model.set_attn_implementation("sdpa")
    assert got == batched(model, prompts, 12)[0] == one_by_one(model, prompts, 12)


def test_a_trained_model_writes_the_same_text(smol, device):
    model, given = smol[0], smol[1](PROMPTS, return_tensors="pt", padding=True).to(device)
    with ops_called() as names:
        got = generated(model, given, max_new_tokens=12)
    assert names.count("paged_attention") == 12 * 30
    model.set_attn_implementation("eager")
    torch.testing.assert_close(got, generated(model, given, max_new_tokens=12), atol=1e-3, rtol=0)


def test_the_report_finds_a_stock_models_wait_for_its_mask():
    """In float32 its experts also meet a fake of torch's that is stricter than the kernel."""
    config = AutoConfig.for_model("mixtral", **SIZES | EXPERTS | {"num_hidden_layers": 1})
    config.use_cache = False
    model = transformers.AutoModel.from_config(config)
    found = opsreg.coverage.report(model, (torch.randint(50, LEFT.shape), LEFT))
    assert found.host_syncs
    assert all(one.source.startswith("masking_utils.py") for one in found.host_syncs)

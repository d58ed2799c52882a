"""Times transformers' models with random weights on our ops, beside their own implementations.

`generate` decodes 32 tokens eagerly for 8 left-padded prompts of up to 1,024. `step` is one step
of that decoding, from a package with CUDA graphs and from transformers' compiled static cache.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import opsreg
from benchmarks.measure import relative_error
from opsreg import ops

DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
PROMPTS, LONGEST, NEW, PAGE, ROUNDS = 8, 1024, 32, 16, 15
COMMON = {"num_hidden_layers": 8, "num_attention_heads": 32, "head_dim": 128, "vocab_size": 32000}
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
MODELS: dict[str, tuple[str, dict[str, int]]] = {
    "H1": ("llama", {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}),
    "H2": ("qwen3_moe", {"hidden_size": 2048, "num_key_value_heads": 4, **EXPERTS}),
}
LARGEST_ERROR = 0.1
"""Between two runs in bfloat16, of the logits of the median prompt. Near ties move experts."""
Way = Callable[[], tuple[Tensor, float]]
"""Gives its first step's logits, and its milliseconds."""


def build(name: str) -> tuple[Any, Tensor, Tensor]:
    """The model, its prompts and their mask."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(MODELS[name][0], **COMMON | MODELS[name][1])
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE)
        mask = torch.arange(LONGEST) >= torch.arange(PROMPTS)[:, None] * (LONGEST * 100 // 1024)
        ids = torch.randint(config.vocab_size, mask.shape)
    return model.eval().requires_grad_(False), ids, mask.long()


def use(model: Any, *, ours: bool) -> None:
    model.set_attn_implementation("opsreg" if ours else "sdpa")
    if hasattr(model.config, "num_experts"):
        model.set_experts_implementation("opsreg" if ours else "grouped_mm")


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    wait = getattr(torch, DEVICE).synchronize
    wait()
    start, result = time.perf_counter(), work()
    wait()
    return result, 1e3 * (time.perf_counter() - start)


def generating(model: Any, ids: Tensor, mask: Tensor, *, ours: bool) -> Way:
    options = {"max_new_tokens": NEW, "min_new_tokens": NEW, "do_sample": False, "pad_token_id": 0}
    options |= {"attention_mask": mask, "output_logits": True, "return_dict_in_generate": True}

    def run() -> tuple[Tensor, float]:
        use(model, ours=ours)
        out, ms = timed(lambda: model.generate(ids, **options))
        return out.logits[0], ms

    return run


class Paged(nn.Module):
    """The model's own modules around `paged_attention`. It gives each sequence's next logits."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.body, self.head = model.model, model.lm_head

    def forward(
        self, ids: Tensor, positions: Tensor, slots: Tensor, cu_seqlens_q: Tensor,
        seqused_k: Tensor, block_table: Tensor, caches: list[Tensor],
    ) -> Tensor:  # fmt: skip
        x = self.body.embed_tokens(ids)[None]
        angles, batch = self.body.rotary_emb(x, positions[None]), (cu_seqlens_q, seqused_k)
        for layer, keys, values in zip(self.body.layers, caches[::2], caches[1::2], strict=True):
            own, y = layer.self_attn, layer.input_layernorm(x)
            projections = own.q_proj, own.k_proj, own.v_proj
            q, k, v = (project(y).unflatten(2, (-1, own.head_dim)) for project in projections)
            if hasattr(own, "q_norm"):
                q, k = own.q_norm(q), own.k_norm(k)
            q, k = apply_rotary_pos_emb(q, k, *angles, unsqueeze_dim=2)
            ops.paged_write(keys, values, k[0], v[0], slots)
            seen = ops.paged_attention(q[0], keys, values, *batch, block_table, causal=True)
            x = x + own.o_proj(seen.flatten(1))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.head(self.body.norm(x[0, cu_seqlens_q[1:] - 1]))


def stepping_from_a_package(model: Any, ids: Tensor, mask: Tensor, new: Tensor) -> Way:
    use(model, ours=True)
    paged, config, columns = Paged(model), model.config, -(-(LONGEST + NEW) // PAGE)
    table = torch.randperm(PROMPTS * columns, device=DEVICE).view(PROMPTS, columns)
    shape = table.numel(), PAGE, config.num_key_value_heads, config.head_dim
    caches = [
        torch.zeros(shape, device=DEVICE, dtype=DTYPE) for _ in range(2 * len(paged.body.layers))
    ]
    lengths, each = mask.sum(1), torch.arange(PROMPTS + 1, device=DEVICE)

    def request(ids: Tensor, sequence: Tensor, position: Tensor, *batch: Tensor) -> tuple[Any, ...]:
        slots = table[sequence, position // PAGE] * PAGE + position % PAGE
        return ids, position, slots, *batch, table, caches

    real = mask.bool()
    places = real.nonzero()[:, 0], (mask.cumsum(1) - 1)[real]
    paged(*request(ids[real], *places, ops.jagged_offsets(lengths), lengths))
    steps = [request(new[n], each[:-1], lengths + n, each, lengths + n + 1) for n in range(NEW)]
    with tempfile.TemporaryDirectory() as folder:
        path = opsreg.export.package(paged, steps[0], f"{folder}/step.pt2", verify=False)
        served = opsreg.export.load(path, check_values=False, buckets={})

    def run() -> tuple[Tensor, float]:
        logits, ms = timed(lambda: [served(*step) for step in steps])
        return logits[0], ms / NEW

    return run


def stepping_from_a_static_cache(model: Any, ids: Tensor, mask: Tensor, new: Tensor) -> Way:
    cache = transformers.StaticCache(model.config, max_cache_len=LONGEST + NEW)
    compiled = torch.compile(model.forward, mode="reduce-overhead", fullgraph=True)
    whole = torch.cat([mask, mask.new_ones(PROMPTS, NEW)], 1)
    positions = (whole.cumsum(1) - 1).clamp(min=0)
    steps = [(new[n, :, None], whole, positions[:, LONGEST + n, None].clone()) for n in range(NEW)]

    def run() -> tuple[Tensor, float]:
        use(model, ours=False)
        cache.reset()
        model(ids, mask, positions[:, :LONGEST], cache, logits_to_keep=1)
        logits, ms = timed(lambda: [compiled(*step, cache).logits.clone() for step in steps])
        return logits[0][:, 0], ms / NEW

    return run


def ways_of(name: str, work: str) -> tuple[Way, Way]:
    """Ours and theirs, each run once and compared."""
    opsreg.compat.transformers.register()
    given = build(name)
    if work == "generate":
        ways = generating(*given, ours=True), generating(*given, ours=False)
    else:
        new = torch.randint(given[0].config.vocab_size, (NEW, PROMPTS), device=DEVICE)
        ways = stepping_from_a_package(*given, new), stepping_from_a_static_cache(*given, new)
    pairs = zip(*(way()[0].float() for way in ways), strict=True)
    if not (error := statistics.median(relative_error([a], [b]) for a, b in pairs)) < LARGEST_ERROR:
        sys.exit(f"{name}'s logits differ by {error:.3g}, so it is not timed")
    return ways


def compare(name: str, work: str, ways: tuple[Way, Way]) -> str:
    """By turns, since the host's speed drifts."""
    rounds = [[way()[1] for way in ways] for _ in range(ROUNDS)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    low, ratio, high = statistics.quantiles(b / a for a, b in rounds)
    times = f"{ours:.2f} ms, beside transformers' {theirs:.2f}"
    return f"{name} {work}: {times} ({ratio:.2f}×; half the turns gave {low:.2f} to {high:.2f})"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.generation", description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("work", choices=["generate", "step"])
    options = parser.parse_args()
    print(compare(options.model, options.work, ways_of(options.model, options.work)))


if __name__ == "__main__":
    main()

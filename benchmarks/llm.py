"""Grouped products, experts and paged attention, beside torch and transformers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import opsreg
from benchmarks import ways
from benchmarks.measure import Run, Workload, relative_error
from opsreg import ops

PEERS = TORCH, TRANSFORMERS, FLASH, CUDNN = "torch", "transformers", "SDPA flash", "SDPA cuDNN"


def _normal(*shape: int, scale: float = 1.0) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16).mul_(scale)


def _workload(
    call: Callable[..., Tensor], args: tuple[Tensor, ...], peers: dict[str, Any],
    exact: Callable[[], Tensor], *, flops: float, moved: float, trained: bool = False,
) -> Workload:  # fmt: skip
    """`exact` gives the result's last rows in float32."""

    @torch.no_grad()
    def error(run: Run) -> float:
        expected = exact()
        return relative_error([run().flatten(0, -expected.ndim)[-len(expected) :]], [expected])

    leaves = [x.requires_grad_(trained) for x in args if x.is_floating_point()]
    contenders = ways.of(call, args) | peers
    del contenders["compiled reference"]  # It would not fit in memory.
    floors = ({"forward": amount, "both": 3 * amount} for amount in (flops, moved))
    passes = ("forward", "both") if trained else ("forward",)
    return Workload(contenders, error, passes, lambda run: leaves, *floors)


def _group_sizes(experts: int, rows: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    shares = torch.randn(experts, generator=generator).exp()
    return torch.multinomial(shares, rows, True, generator=generator).bincount(minlength=experts)


def grouped(experts: int, rows: int, k: int, n: int) -> Workload:
    sizes = _group_sizes(experts, rows)
    a, weights, offs = _normal(rows, k), _normal(experts, n, k), sizes.cumsum(0).int().cuda()
    parts = a.split(sizes.tolist())
    return _workload(
        lambda a, weights, offs: ops.grouped_mm(a, weights.mT, offs), (a, weights, offs),
        {TORCH: lambda: lambda: torch._grouped_mm(a, weights.mT, offs)},
        lambda: torch.cat([part.float() @ weights[e].T.float() for e, part in enumerate(parts)]),
        flops=2 * rows * k * n, moved=2 * (int((sizes > 0).sum()) * k * n + rows * (k + n)),
        trained=True,
    )  # fmt: skip


def _quantized(weights: Tensor) -> tuple[Tensor, ...]:
    each = (ops.quantize_fp8(matrix, block_rows=128) for matrix in weights)
    return tuple(map(torch.stack, zip(*each, strict=True)))


def grouped_fp8(experts: int, rows: int, k: int, n: int) -> Workload:
    """The weights are FP8 already, and the activations are rounded within the time."""
    sizes, a = _group_sizes(experts, rows), _normal(rows, k)
    args = a, *_quantized(_normal(experts, n, k)), sizes.cumsum(0).int().cuda()

    def call(a: Tensor, weights: Tensor, scales: Tensor, offs: Tensor) -> Tensor:
        return ops.grouped_mm_fp8(*ops.quantize_fp8(a), weights.mT, scales.mT, offs)

    def exact() -> Tensor:
        last = int(sizes.nonzero()[-1])
        own = (x[last : last + 1] for x in args[1:3])
        with opsreg.pin("reference"):
            return call(a[-sizes[last] :], *own, sizes[last : last + 1].cuda()).float()

    moved = int((sizes > 0).sum()) * k * n + 2 * rows * (k + n)
    return _workload(call, args, {}, exact, flops=2 * rows * k * n, moved=moved)


def experts_fp8(
    tokens: int, count: int = 128, k: int = 8, width: int = 2048, inner: int = 768
) -> Workload:
    weights, indices = _normal(tokens, count).float().softmax(1).topk(k)
    gate_up = _quantized(_normal(count, 2 * inner, width, scale=width**-0.5))
    down = _quantized(_normal(count, width, inner, scale=inner**-0.5))
    args = _normal(tokens, width), indices, weights, *gate_up, *down

    def exact() -> Tensor:
        with opsreg.pin("reference"):
            return ops.moe_experts_fp8(
                args[0][-16:].float(), indices[-16:], weights[-16:], *args[3:]
            )

    return _workload(
        ops.moe_experts_fp8, args, {}, exact, flops=6 * tokens * k * width * inner,
        moved=3 * len(indices.unique()) * width * inner + 4 * tokens * width,
    )  # fmt: skip


def experts(
    tokens: int, count: int = 128, k: int = 8, width: int = 2048, inner: int = 768
) -> Workload:
    weights, indices = _normal(tokens, count).float().softmax(1).topk(k)
    gate_up = _normal(count, 2 * inner, width, scale=width**-0.5)
    down = _normal(count, width, inner, scale=inner**-0.5)
    gate_up, down = map(torch.nn.Parameter, (gate_up, down))
    args = _normal(tokens, width), indices, weights.bfloat16(), gate_up, down

    def peer() -> Run | None:
        try:
            from transformers.models.qwen3_moe import Qwen3MoeConfig, modeling_qwen3_moe
        except ImportError:
            return None
        config = Qwen3MoeConfig(num_experts=count, experts_implementation="grouped_mm")
        with torch.device("meta"):
            module = modeling_qwen3_moe.Qwen3MoeExperts(config)
        module.gate_up_proj, module.down_proj = gate_up, down
        return partial(module, *args[:3])

    def exact() -> Tensor:
        with opsreg.pin("reference"):
            return ops.moe_experts(
                args[0][-16:].float(), indices[-16:], args[2][-16:], gate_up.float(), down.float()
            )

    return _workload(
        ops.moe_experts, args, {TRANSFORMERS: peer}, exact, flops=6 * tokens * k * width * inner,
        moved=6 * len(indices.unique()) * width * inner + 4 * tokens * width, trained=tokens > 1000,
    )  # fmt: skip


def _paged(dense: list[Tensor], queries: int, page: int) -> tuple[Tensor, ...]:
    """Caches with the rows of `dense` [B, L, ...] in shuffled pages, and the batch's integers."""
    batch, keys = dense[0].shape[:2]
    table = torch.randperm(batch * -(-keys // page), device="cuda").view(batch, -1)
    padded = (F.pad(x, (0, 0) * (x.ndim - 2) + (0, -keys % page)) for x in dense)
    caches = [x.reshape(-1, page, *x.shape[2:])[table.flatten().argsort()] for x in padded]
    offsets = torch.arange(batch + 1, device="cuda") * queries
    return *caches, offsets.int(), offsets.new_full((batch,), keys).int(), table.int()


def attention(
    batch: int, queries: int, keys: int, page: int,
    heads: int = 32, key_heads: int = 8, width: int = 128, stored: torch.dtype = torch.bfloat16,
) -> Workload:  # fmt: skip
    q = _normal(batch, queries, heads, width)
    k, v = (_normal(batch, keys, key_heads, width).to(stored).to(q.dtype) for _ in range(2))
    dense = [x.transpose(1, 2).contiguous() for x in (q, k, v)]

    def sdpa(backend: SDPBackend, *args: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(
                *args, is_causal=queries > 1, enable_gqa=True
            ).transpose(1, 2)

    backends = {FLASH: SDPBackend.FLASH_ATTENTION, CUDNN: SDPBackend.CUDNN_ATTENTION}
    *caches, offsets, lengths, table = _paged([k, v], queries, page)
    scales = [] if stored == q.dtype else [q.new_ones(key_heads, dtype=torch.float32)]

    def call(*args: Tensor) -> Tensor:
        scale = args[6] if scales else None
        return ops.paged_attention(*args[:6], causal=True, k_scale=scale, v_scale=scale)

    return _workload(
        call, (q.flatten(0, 1), *(x.to(stored) for x in caches), offsets, lengths, table, *scales),
        {name: partial(partial, sdpa, backend, *dense) for name, backend in backends.items()},
        lambda: sdpa(SDPBackend.MATH, *(x[-1:].float() for x in dense))[0],
        flops=4 * q.numel() * (keys - (queries - 1) / 2),
        moved=2 * (q.nbytes + k.numel() * stored.itemsize),
    )  # fmt: skip


def mla(
    batch: int, keys: int, page: int, heads: int = 16, stored: torch.dtype = torch.bfloat16
) -> Workload:
    q, kv = _normal(batch, heads, 576), _normal(batch, keys, 576).to(stored).bfloat16()
    cache, *integers = _paged([kv], 1, page)

    def call(q: Tensor, cache: Tensor, *integers: Tensor) -> Tensor:
        parts = *q.split(512, dim=2), *cache.split(512, dim=2)
        return ops.paged_mla(*parts, *integers, softmax_scale=192**-0.5)

    return _workload(
        call, (q, cache.to(stored), *integers), {},
        lambda: (q.float() @ kv.float().mT * 192**-0.5).softmax(2) @ kv[..., :512].float(),
        flops=2 * batch * heads * keys * (576 + 512), moved=kv.numel() * stored.itemsize,
    )  # fmt: skip


WORKLOADS = {
    "G1": partial(grouped, 8, 8192, 4096, 14336),
    "G2": partial(grouped, 128, 32768, 2048, 1536),
    "G3": partial(grouped, 128, 512, 2048, 1536),
    "G2-odd": partial(grouped, 60, 9001, 2880, 1416),
    "G1-fp8": partial(grouped_fp8, 8, 8192, 4096, 14336),
    "G2-fp8": partial(grouped_fp8, 128, 32768, 2048, 1536),
    "G3-fp8": partial(grouped_fp8, 128, 512, 2048, 1536),
    "X1": partial(experts, 4096),
    "X2": partial(experts, 64),
    "X1-fp8": partial(experts_fp8, 4096),
    "X2-fp8": partial(experts_fp8, 64),
    **{f"F1-{page}": partial(attention, 4, 4096, 4096, page) for page in (16, 64)},
    **{f"F2-{page}": partial(attention, 64, 1, 4096, page) for page in (16, 64)},
    **{f"F3-{page}": partial(mla, 64, 4096, page) for page in (16, 64)},
    "F1-odd": partial(attention, 7, 1500, 1500, 16, 28, 4),
    "F1-narrow": partial(attention, 4, 3000, 3000, 16, 32, 8, 64),
    "F1-wide": partial(attention, 2, 3000, 3000, 16, 16, 4, 256),
    "F2-odd": partial(attention, 75, 1, 3001, 16, 28, 4),
    "F2-long": partial(attention, 1, 1, 131072, 16),
    "F3-odd": partial(mla, 37, 7001, 64),
    "F2-fp8": partial(attention, 64, 1, 4096, 16, stored=torch.float8_e4m3fn),
    "F2-odd-fp8": partial(attention, 75, 1, 3001, 16, 28, 4, stored=torch.float8_e4m3fn),
    "F3-fp8": partial(mla, 64, 4096, 64, stored=torch.float8_e4m3fn),
}

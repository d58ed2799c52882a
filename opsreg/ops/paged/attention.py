"""Softmax attention over a paged cache, in FlashAttention's and vLLM's terms."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from opsreg.declare import op
from opsreg.errors import ArgumentError
from opsreg.kernels.paged.attention import launchers
from opsreg.ops.expect import FLOATS, KERNEL_FLOATS, Shapes, at_least, fails
from opsreg.ops.paged import sequences
from opsreg.ops.paged.write import CACHES
from opsreg.registry.entry import Bound
from opsreg.registry.requirements import at_most, dtypes, gpu, same_dtype


@op(
    "opsreg::paged_attention",
    autocast="lower",
    keep_dtype=(*CACHES, "alibi_slopes"),
    jagged={"cu_seqlens_q": "q"},
)
def paged_attention(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    cu_seqlens_q: Tensor,
    seqused_k: Tensor,
    block_table: Tensor,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
) -> Tensor:
    """softmax(scores) @ v for `q` [T, H, D], whose sequences `cu_seqlens_q` [B + 1] divides.

    Sequence b has `seqused_k[b]` keys, its new tokens' among them. Key j is at
    [block_table[b, j // P], j % P] of `key_cache` [pages, P, Hkv, D], and its value there in
    `value_cache` [pages, P, Hkv, V]. Head h reads head h // (H / Hkv).

    The last query has the last key's position. One at p sees the keys from p - `window_size[0]` to
    p + `window_size[1]`, where -1 is no limit, and if `causal` none past p. Without any it gives
    zero. Slots that no query sees may hold anything, and their pages may be -1.

    A score is s = `softmax_scale` · q · k, by default over √D. A `softcap` c > 0 makes it
    c · tanh(s / c), and `alibi_slopes` [H] then takes slope · |p - j| off.
    """
    options = _options(q, softmax_scale, causal, window_size, softcap, alibi_slopes)
    batch = cu_seqlens_q, seqused_k, block_table
    return sequences.attend(q, [key_cache], value_cache, *batch, **options)


def _options(
    q: Tensor, scale: float | None, causal: bool, window_size: Any, softcap: float, slopes: Any
) -> dict[str, Any]:
    scale = int(q.shape[2]) ** -0.5 if scale is None else scale
    window = sequences.sides(causal, window_size)
    return {"scale": scale, "window": window, "softcap": softcap, "slopes": slopes}


@paged_attention.fake
def _(q: Tensor, key_cache: Tensor, value_cache: Tensor, **rest: Any) -> Tensor:
    shapes = Shapes()
    shapes.expect("q", q, "tokens heads width", FLOATS)
    shapes.expect("key_cache", key_cache, "pages page_size key_heads width", FLOATS)
    shapes.expect("value_cache", value_cache, "pages page_size key_heads value_width", "key_cache")
    shapes.expect("alibi_slopes", rest["alibi_slopes"], "heads", FLOATS)
    for name, axis in (("q", "heads"), ("q", "width"), ("key_cache", "key_heads")):
        at_least(f"the {axis} of {name}", shapes[axis], 1)
    if fails(shapes["heads"] % shapes["key_heads"] == 0):
        came = f"q has {shapes['heads']} heads and key_cache {shapes['key_heads']}"
        raise ArgumentError(f"{came}, but the first must be a multiple of the second")
    sequences.expect_batch(shapes, **rest)
    at_least("softcap", rest["softcap"], 0)
    if (window := rest["window_size"]) is not None and (len(window) != 2 or min(window) < -1):
        raise ArgumentError(f"window_size is {window}, but must be (left, right), each at least -1")
    return q.new_empty(shapes["tokens"], shapes["heads"], shapes["value_width"])


@paged_attention.bounds
def _(key_cache: Tensor, seqused_k: Tensor, block_table: Tensor, **_: Any) -> Iterator[Bound]:
    return sequences.batch_bounds(key_cache, seqused_k, block_table)


@paged_attention.check_values
def _(key_cache: Tensor, causal: bool, window_size: Any, **rest: Any) -> None:
    batch = rest["cu_seqlens_q"], rest["seqused_k"], rest["block_table"]
    sequences.check_pages(key_cache, *batch, sequences.sides(causal, window_size)[0])


@paged_attention.kernel(
    "triton",
    requires=[
        gpu(),
        dtypes(*KERNEL_FLOATS),
        same_dtype("q", "key_cache"),
        at_most("q", 2, launchers.WIDEST),
        at_most("value_cache", 3, launchers.WIDEST),
    ],
    replay=True,
)
def _(
    q: Tensor, key_cache: Tensor, value_cache: Tensor, cu_seqlens_q: Tensor, seqused_k: Tensor,
    block_table: Tensor, softmax_scale: float | None, causal: bool, window_size: Any,
    softcap: float, alibi_slopes: Tensor | None,
) -> Tensor:  # fmt: skip
    options = _options(q, softmax_scale, causal, window_size, softcap, alibi_slopes)
    batch = cu_seqlens_q, seqused_k, block_table
    return launchers.attend(q, key_cache, value_cache, *batch, **options)


def _sample(
    make: Any, queries: Sequence[int], keys: Sequence[int], page_size: int,
    heads: tuple[int, int], widths: tuple[int, int], spare: int = 0, **options: Any,
) -> dict[str, Any]:  # fmt: skip
    pages, batch = sequences.sample_batch(make, queries, keys, page_size, start=spare)
    caches = (make(pages, page_size, heads[1], width) for width in widths)
    q = make(sum(queries) + 2 * spare, heads[0], widths[0])
    return {"q": q, **dict(zip(CACHES, caches, strict=True)), **batch, "causal": True, **options}


@paged_attention.samples
def _(make: Any) -> Iterator[Any]:
    scored: Any = {"softcap": 2.0, "alibi_slopes": make(6).float().abs() / 8}
    near = {"window_size": (40, 0), **scored}
    yield _sample(make, (5, 0, 1, 3), (9, 2, 300, 4), 7, (6, 2), (25, 50), spare=1, **near)
    yield _sample(make, (70, 1), (200, 17), 16, (2, 1), (96, 96))
    yield _sample(make, (2,), (1100,), 64, (4, 1), (128, 128), softmax_scale=0.2)
    both_ways: Any = {"causal": False, "window_size": (150, 3), "softmax_scale": -0.1}
    yield _sample(make, (40,), (600,), 1, (1, 1), (8, 8), **both_ways)
    yield _sample(make, (1, 2), (0, 40), 16, (1, 1), (256, 256), causal=False)
    yield _sample(make, (24,), (330,), 64, (6, 1), (128, 128), window_size=(250, 0), **scored)
    yield _sample(make, (), (), 16, (2, 2), (8, 8), spare=1)
    yield _sample(make, (0, 0), (4, 0), 16, (2, 2), (8, 8))


@paged_attention.workloads
def _(make: Any) -> Iterator[Any]:
    for width in (64, 128, 256):
        for batch, new, longest in ((3, 1, 30000), (90, 1, 3000), (5, 2500, 3500)):
            keys = make.randint(max(new, longest // 2), longest, (batch,)).tolist()
            sample = _sample(make, [new] * batch, keys, 16, (16, 4), (width, width))
            yield sample | {name: sample[name].detach() for name in ("q", *CACHES)}


@paged_attention.flops
def _(q: Tensor, value_cache: Tensor, block_table: Tensor, **_: Any) -> float:
    """As if each query saw half of what its table can list."""
    seen = block_table.shape[1] * value_cache.shape[1] / 2
    return 2 * len(q) * seen * q.shape[1] * (q.shape[2] + value_cache.shape[3])


paged_attention.shard(
    "heads", {"q": 1, "key_cache": 2, "value_cache": 2, "alibi_slopes": 0}, outputs=1
)

"""Softmax attention over a paged cache, in FlashAttention's and vLLM's terms."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from opsreg.declare import op
from opsreg.errors import ArgumentError
from opsreg.kernels.paged.attention import launchers
from opsreg.kernels.paged.attention.hopper import launchers as hopper
from opsreg.kernels.paged.attention.problem import Problem
from opsreg.ops.expect import FLOATS, Shapes, at_least, fails
from opsreg.ops.fp8 import FP8, to_fp8
from opsreg.ops.paged import sequences
from opsreg.ops.paged.write import CACHES, SCALES
from opsreg.registry.entry import Bound
from opsreg.registry.pins import is_pinned
from opsreg.registry.requirements import Requirement, at_most, equals, multiple_of


@op(
    "opsreg::paged_attention",
    autocast="lower",
    keep_dtype=(*CACHES, *SCALES, "alibi_slopes", "sinks"),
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
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    skip_missing_pages: bool = False,
) -> Tensor:
    """softmax(scores) @ v for `q` [T, H, D], whose sequences `cu_seqlens_q` [B + 1] divides.

    Sequence b has `seqused_k[b]` keys, its new tokens' among them. Key j is at
    [block_table[b, j // P], j % P] of `key_cache` [pages, P, Hkv, D], and its value there in
    `value_cache` [pages, P, Hkv, V]. Head h reads head h // (H / Hkv).

    The last query has the last key's position. One at p sees the keys from p - `window_size[0]` to
    p + `window_size[1]`, where -1 is no limit, and if `causal` none past p. Without any it gives
    zero. Slots that no query sees may hold anything, and their pages may be -1. With
    `skip_missing_pages` any page may be -1, which hides its keys.

    A score is s = `softmax_scale` · q · k, by default over √D. A `softcap` c > 0 makes it
    c · tanh(s / c), and `alibi_slopes` [H] then takes slope · |p - j| off. Each of `sinks` [H] is
    the score of one more key, which all its head's queries see and whose value is zero.

    The caches may be `float8_e4m3fn`, which is read exactly. A key is what its cache holds times
    its head's `k_scale` [Hkv], and a value likewise with `v_scale`.
    """
    return sequences.attend(_problem(**locals()))


def _problem(
    q: Tensor, key_cache: Tensor, value_cache: Tensor, cu_seqlens_q: Tensor, seqused_k: Tensor,
    block_table: Tensor, softmax_scale: float | None, causal: bool, window_size: Any,
    alibi_slopes: Tensor | None, **rest: Any,
) -> Problem:  # fmt: skip
    scale = int(q.shape[2]) ** -0.5 if softmax_scale is None else softmax_scale
    return Problem(
        q, key_cache, value_cache, cu_seqlens_q, seqused_k, block_table, scale,
        sequences.sides(causal, window_size), slopes=alibi_slopes, **rest,
    )  # fmt: skip


@paged_attention.fake
def _(q: Tensor, key_cache: Tensor, value_cache: Tensor, **rest: Any) -> Tensor:
    shapes = Shapes()
    shapes.expect("q", q, "tokens heads width", FLOATS)
    shapes.expect("key_cache", key_cache, "pages page_size key_heads width", (*FLOATS, FP8))
    shapes.expect("value_cache", value_cache, "pages page_size key_heads value_width", "key_cache")
    for name in ("alibi_slopes", "sinks", *SCALES):
        shapes.expect(name, rest[name], "key_heads" if name in SCALES else "heads", FLOATS)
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
    if not rest["skip_missing_pages"]:
        sequences.check_pages(key_cache, *batch, sequences.sides(causal, window_size)[0])


_NARROW = at_most("q", 2, launchers.WIDEST), at_most("value_cache", 3, launchers.WIDEST)
_HOPPER = sequences.fits_hopper(
    "key_cache",
    *_NARROW,
    multiple_of("q", 2, 16),
    Requirement(
        lambda call: call["q"].shape[2] == call["value_cache"].shape[3],
        "it needs one width for keys and values",
    ),
    Requirement(
        lambda call: call["key_cache"].dtype == FP8 or all(call[x] is None for x in SCALES),
        "it takes scales only for FP8",
    ),
    equals("skip_missing_pages", False),
)


@paged_attention.kernel(
    "triton", requires=[*sequences.readable("key_cache"), *_NARROW], **sequences.OPTIONS
)
def _(**arguments: Any) -> Tensor:
    return launchers.attend(_problem(**arguments))


@paged_attention.kernel("hopper", requires=[_HOPPER], **sequences.OPTIONS)
def _(**arguments: Any) -> Tensor:
    return hopper.attend(_problem(**arguments), always=is_pinned(paged_attention.name))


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
    scored: Any = {"softcap": 2.0, "alibi_slopes": make(6).float().abs() / 8, "sinks": make(6)}
    near = {"window_size": (40, 0), **scored}
    yield _sample(make, (5, 0, 1, 3), (9, 2, 300, 4), 7, (6, 2), (25, 50), spare=1, **near)
    yield _sample(make, (70, 1), (200, 17), 16, (2, 1), (96, 96))
    yield _sample(make, (2,), (1100,), 64, (4, 1), (128, 128), softmax_scale=0.2)
    both_ways: Any = {"causal": False, "window_size": (150, 3), "softmax_scale": -0.1}
    yield _sample(make, (40,), (600,), 1, (1, 1), (8, 8), **both_ways)
    yield _sample(make, (1, 2), (0, 40), 16, (1, 1), (256, 256), causal=False)
    yield _sample(make, (24,), (330,), 64, (6, 1), (128, 128), window_size=(250, 0), **scored)
    small = _sample(make, (1, 19), (600, 70), 16, (6, 2), (64, 64), sinks=make(6))
    small |= {name: to_fp8(50 * small[name]) for name in CACHES}
    yield small | {name: (1 + make(2).float().abs()) / 70 for name in SCALES}
    holes = _sample(make, (33, 1), (70, 300), 2, (2, 1), (16, 16), skip_missing_pages=True)
    yield holes | {"block_table": holes["block_table"].where(holes["block_table"] % 3 > 0, -1)}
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


_BY_HEAD = dict.fromkeys(("alibi_slopes", "sinks", *SCALES), 0)
paged_attention.shard("heads", {"q": 1, "key_cache": 2, "value_cache": 2, **_BY_HEAD}, outputs=1)

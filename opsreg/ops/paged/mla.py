"""DeepSeek's multi-head latent attention over a paged cache."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from opsreg.declare import op
from opsreg.kernels.paged.attention import launchers
from opsreg.kernels.paged.attention.hopper import launchers as hopper
from opsreg.kernels.paged.attention.problem import UNBOUNDED, Problem
from opsreg.ops.expect import FLOATS, Shapes, at_least
from opsreg.ops.fp8 import FP8, to_fp8
from opsreg.ops.paged import sequences
from opsreg.registry.entry import Bound
from opsreg.registry.pins import is_pinned
from opsreg.registry.requirements import at_most, multiple_of

_CACHES = ("kv_cache", "rope_cache")


@op(
    "opsreg::paged_mla",
    autocast="lower",
    keep_dtype=(*_CACHES, "kv_scale"),
    jagged={"cu_seqlens_q": ("q", "q_rope")},
)
def paged_mla(
    q: Tensor,
    q_rope: Tensor,
    kv_cache: Tensor,
    rope_cache: Tensor,
    cu_seqlens_q: Tensor,
    seqused_k: Tensor,
    block_table: Tensor,
    *,
    softmax_scale: float,
    causal: bool = False,
    kv_scale: Tensor | None = None,
) -> Tensor:
    """softmax(softmax_scale · (q @ kvᵀ + q_rope @ ropeᵀ)) @ kv, which is still latent.

    `q` and the result are [T, H, R], and `q_rope` is [T, H, S]. All heads share `kv_cache`
    [pages, P, R] and `rope_cache` [pages, P, S], which may be views of one tensor. The caller folds
    the keys' up-projection into `q`, and applies the values' afterwards. The scale has no default,
    as it comes from the model's own head width. Both caches are read times `kv_scale` [1]. The rest
    is as in `paged_attention`.
    """
    return sequences.attend(_problem(**locals()))


def _problem(
    q: Tensor, q_rope: Tensor, kv_cache: Tensor, rope_cache: Tensor, cu_seqlens_q: Tensor,
    seqused_k: Tensor, block_table: Tensor, softmax_scale: float, causal: bool, kv_scale: Any,
) -> Problem:  # fmt: skip
    return Problem(
        q, kv_cache[:, :, None], None, cu_seqlens_q, seqused_k, block_table, softmax_scale,
        sequences.sides(causal), k_scale=kv_scale, v_scale=kv_scale, q_rope=q_rope,
        ropes=rope_cache[:, :, None],
    )  # fmt: skip


@paged_mla.fake
def _(q: Tensor, q_rope: Tensor, kv_cache: Tensor, rope_cache: Tensor, **rest: Any) -> Tensor:
    shapes = Shapes()
    shapes.expect("q", q, "tokens heads latent", FLOATS)
    shapes.expect("q_rope", q_rope, "tokens heads rope", "q")
    shapes.expect("kv_cache", kv_cache, "pages page_size latent", (*FLOATS, FP8))
    shapes.expect("rope_cache", rope_cache, "pages page_size rope", "kv_cache")
    shapes.define("key_heads", 1, "the one latent that all heads share")
    shapes.expect("kv_scale", rest["kv_scale"], "key_heads", FLOATS)
    for name, axis in (("q", "heads"), ("q", "latent"), ("q_rope", "rope")):
        at_least(f"the {axis} of {name}", shapes[axis], 1)
    sequences.expect_batch(shapes, **rest)
    return q.new_empty(q.shape)


@paged_mla.bounds
def _(kv_cache: Tensor, seqused_k: Tensor, block_table: Tensor, **_: Any) -> Iterator[Bound]:
    return sequences.batch_bounds(kv_cache, seqused_k, block_table)


@paged_mla.check_values
def _(
    kv_cache: Tensor, cu_seqlens_q: Tensor, seqused_k: Tensor, block_table: Tensor, **_: Any
) -> None:
    sequences.check_pages(kv_cache, cu_seqlens_q, seqused_k, block_table, UNBOUNDED)


_NARROW = at_most("q", 2, launchers.WIDEST_LATENT), at_most("q_rope", 2, launchers.WIDEST_ROPE)
_ALIGNED = multiple_of("q", 2, 16), multiple_of("q_rope", 2, 16)
_HOPPER = sequences.fits_hopper("kv_cache", *_NARROW, *_ALIGNED)


@paged_mla.kernel(
    "triton", requires=[*sequences.readable("kv_cache"), *_NARROW], **sequences.OPTIONS
)
def _(**arguments: Any) -> Tensor:
    return launchers.attend(_problem(**arguments))


@paged_mla.kernel("hopper", requires=[_HOPPER], **sequences.OPTIONS)
def _(**arguments: Any) -> Tensor:
    return hopper.attend(_problem(**arguments), always=is_pinned(paged_mla.name))


def _sample(
    make: Any, queries: Sequence[int], keys: Sequence[int], page_size: int,
    heads: int, latent: int, rope: int,
) -> dict[str, Any]:  # fmt: skip
    pages, batch = sequences.sample_batch(make, queries, keys, page_size)
    return {
        "q": make(sum(queries), heads, latent),
        "q_rope": make(sum(queries), heads, rope),
        "kv_cache": make(pages, page_size, latent),
        "rope_cache": make(pages, page_size, rope),
        **batch,
        "softmax_scale": (latent + rope) ** -0.5,
        "causal": True,
    }


@paged_mla.samples
def _(make: Any) -> Iterator[Any]:
    yield _sample(make, (2, 0, 1), (9, 2, 270), 7, 5, 50, 24)
    yield _sample(make, (1,), (330,), 64, 16, 512, 64)
    yield _sample(make, (4,), (70,), 16, 20, 512, 64)
    small = _sample(make, (1, 2), (300, 9), 16, 4, 128, 32)
    small |= {name: to_fp8(50 * small[name]) for name in _CACHES}
    yield small | {"kv_scale": (1 + make(1).float().abs()) / 70}
    yield _sample(make, (0,), (3,), 1, 2, 8, 8)


@paged_mla.workloads
def _(make: Any) -> Iterator[Any]:
    for batch, new, heads in ((4, 1, 16), (90, 1, 16), (40, 2, 64)):
        keys = make.randint(2000, 6000, (batch,)).tolist()
        sample = _sample(make, [new] * batch, keys, 64, heads, 512, 64)
        yield sample | {name: sample[name].detach() for name in ("q", "q_rope", *_CACHES)}


@paged_mla.flops
def _(q: Tensor, q_rope: Tensor, kv_cache: Tensor, block_table: Tensor, **_: Any) -> float:
    """As if each query saw half of what its table can list."""
    return block_table.shape[1] * kv_cache.shape[1] * (2 * q.numel() + q_rope.numel())


paged_mla.shard("heads", {"q": 1, "q_rope": 1}, outputs=1)

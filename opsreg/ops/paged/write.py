"""The write to a paged cache."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from opsreg.declare import op
from opsreg.errors import ArgumentError
from opsreg.kernels.paged import write as kernel
from opsreg.ops.expect import FLOATS, INTEGERS, Shapes, at_least
from opsreg.ops.fp8 import FP8, HAS_FP8, to_fp8
from opsreg.ops.paged.rows import put
from opsreg.registry.entry import Bound
from opsreg.registry.requirements import contiguous, dtypes, gpu

CACHES, SCALES = ("key_cache", "value_cache"), ("k_scale", "v_scale")


@op("opsreg::paged_write", mutates=CACHES, keep_dtype=("k", "v", *SCALES))
def paged_write(
    key_cache: Tensor,
    value_cache: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    *,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """Puts row t of `k` and of `v` [T, ...] into slot `slots[t]` of its cache [pages, P, ...].

    Slot s is row s % P of page s // P. A row whose slot is -1, or is otherwise outside the cache,
    is skipped. What a slot that is named twice holds is undefined.

    A cache of `float8_e4m3fn` takes rows of any float. Each element is divided in float32 by its
    head's scale, held within ±448 and rounded to the nearest. `k_scale` and `v_scale` are [heads]
    for rows [T, heads, width], and otherwise [1].
    """
    put(key_cache, slots, _as_stored(k, key_cache, k_scale))
    put(value_cache, slots, _as_stored(v, value_cache, v_scale))


def _as_stored(rows: Tensor, cache: Tensor, scale: Tensor | None) -> Tensor:
    if rows.dtype == cache.dtype:
        return rows
    if scale is None:
        return to_fp8(rows.float())
    return to_fp8(rows.float() / (scale[:, None] if rows.ndim == 3 else scale).float())


@paged_write.fake
def _(
    key_cache: Tensor, value_cache: Tensor, k: Tensor, v: Tensor, slots: Tensor, **scales: Any
) -> None:
    shapes = Shapes()
    for name, cache, given, rows in zip(
        CACHES, (key_cache, value_cache), "kv", (k, v), strict=True
    ):
        if cache.ndim != rows.ndim + 1:
            raise ArgumentError(
                f"{name} has shape {list(cache.shape)} and {given} {list(rows.shape)}, "
                "but they must be [pages, page_size, ...] and [tokens, ...]"
            )
        axes = " ".join(f"{given}_axis_{n}" for n in range(1, rows.ndim))
        shapes.expect(name, cache, f"pages page_size {axes}")
        is_rounded, scale = cache.dtype == FP8 != rows.dtype, f"{given}_scale"
        shapes.expect(given, rows, f"tokens {axes}", FLOATS if is_rounded else name)
        if scales[scale] is not None and not is_rounded:
            raise ArgumentError(f"{scale} is given, but is only for rows that are rounded to FP8")
        shapes.define(f"{given}_heads", rows.shape[1] if rows.ndim == 3 else 1, given)
        shapes.expect(scale, scales[scale], f"{given}_heads", FLOATS)
    shapes.expect("slots", slots, "tokens", INTEGERS)
    at_least("the slots of key_cache", shapes["pages"] * shapes["page_size"], 1)


@paged_write.bounds
def _(key_cache: Tensor, slots: Tensor, **_: Any) -> Iterator[Bound]:
    last = key_cache.shape[0] * key_cache.shape[1] - 1
    yield Bound("slots", slots, last, "the last slot", least=-1)


_TRITON = [gpu(), dtypes(*FLOATS, FP8), HAS_FP8, contiguous(*CACHES)]
paged_write.kernel("triton", requires=_TRITON, replay=True)(kernel.forward)


@paged_write.samples
def _(make: Any) -> Iterator[Any]:
    slots = make.integers(14, -1, 0, 7, 3, -1)
    yield make(5, 3, 2, 25), make(5, 3, 2, 50), make(6, 2, 25), make(6, 2, 50), slots
    spread = (make.offsets(*[1] * 139) * 7 % 160).int()
    yield make(10, 16, 520), make(10, 16, 64), make(140, 520), make(140, 64), spread
    yield {
        "key_cache": to_fp8(make(5, 3, 2, 24)),
        "value_cache": to_fp8(make(5, 3, 2, 16)),
        "k": make(6, 2, 24),
        "v": make(6, 2, 16, scale=300),
        "slots": slots,
        "k_scale": (1 + make(2).float().abs()) / 400,
    }
    yield make(2, 1, 8), make(2, 1, 8), make(2, 8), make(2, 8), make.integers(-1, -1)
    yield make(1, 4, 8), make(1, 4, 8), make(0, 8), make(0, 8), make.integers()


paged_write.shard(
    "heads", {"key_cache": 2, "value_cache": 2, "k": 1, "v": 1, "k_scale": 0, "v_scale": 0}
)

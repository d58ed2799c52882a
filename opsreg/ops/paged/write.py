"""The write to a paged cache."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from opsreg.declare import op
from opsreg.errors import ArgumentError
from opsreg.kernels.paged import write as kernel
from opsreg.ops.expect import INTEGERS, Shapes, at_least
from opsreg.ops.jagged.padding import COPYABLE
from opsreg.ops.paged.rows import put
from opsreg.registry.entry import Bound
from opsreg.registry.requirements import contiguous

CACHES = ("key_cache", "value_cache")


@op("opsreg::paged_write", mutates=CACHES, keep_dtype=("k", "v"))
def paged_write(
    key_cache: Tensor, value_cache: Tensor, k: Tensor, v: Tensor, slots: Tensor
) -> None:
    """Puts row t of `k` and of `v` [T, ...] into slot `slots[t]` of its cache [pages, P, ...].

    Slot s is row s % P of page s // P. A row whose slot is -1, or is otherwise outside the cache,
    is skipped. What a slot that is named twice holds is undefined.
    """
    put(key_cache, slots, k)
    put(value_cache, slots, v)


@paged_write.fake
def _(key_cache: Tensor, value_cache: Tensor, k: Tensor, v: Tensor, slots: Tensor) -> None:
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
        shapes.expect(given, rows, f"tokens {axes}", name)
    shapes.expect("slots", slots, "tokens", INTEGERS)
    at_least("the slots of key_cache", shapes["pages"] * shapes["page_size"], 1)


@paged_write.bounds
def _(key_cache: Tensor, slots: Tensor, **_: Any) -> Iterator[Bound]:
    last = key_cache.shape[0] * key_cache.shape[1] - 1
    yield Bound("slots", slots, last, "the last slot", least=-1)


paged_write.kernel("triton", requires=[*COPYABLE, contiguous(*CACHES)], replay=True)(kernel.forward)


@paged_write.samples
def _(make: Any) -> Iterator[Any]:
    slots = make.integers(14, -1, 0, 7, 3, -1)
    yield make(5, 3, 2, 25), make(5, 3, 2, 50), make(6, 2, 25), make(6, 2, 50), slots
    spread = (make.offsets(*[1] * 139) * 7 % 160).int()
    yield make(10, 16, 520), make(10, 16, 64), make(140, 520), make(140, 64), spread
    yield make(2, 1, 8), make(2, 1, 8), make(2, 8), make(2, 8), make.integers(-1, -1)
    yield make(1, 4, 8), make(1, 4, 8), make(0, 8), make(0, 8), make.integers()


paged_write.shard("heads", {"key_cache": 2, "value_cache": 2, "k": 1, "v": 1})

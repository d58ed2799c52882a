"""The loss of retrieval."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opsreg.declare import op
from opsreg.errors import ArgumentError
from opsreg.kernels.retrieval import bags
from opsreg.kernels.retrieval import softmax as kernel
from opsreg.ops.expect import FLOATS, INTEGERS, KERNEL_FLOATS, Shapes, at_least, fails, fits_int32
from opsreg.ops.ranges import wide, widened
from opsreg.registry.entry import Bound
from opsreg.registry.requirements import Requirement, at_most, dtypes, gpu, on_cpu


@op("opsreg::sampled_softmax", autocast="lower", keep_dtype=("log_q",))
def sampled_softmax(
    queries: Tensor,
    items: Tensor,
    positives: Tensor,
    negatives: Tensor,
    log_q: Tensor | None = None,
    *,
    temperature: float = 1.0,
) -> Tensor:
    """The cross-entropy [T] of each query's positive item among its negatives, in float32.

    `positives` [T] and `negatives` name rows of `items` [N, D]. `negatives` is [T, K], or [K] for
    all `queries` [T, D]. One that equals the positive is left out. Item i has the logit
    query · items[i] / `temperature` - `log_q`[i], where `log_q` [N] is the log of its chance to be
    drawn.
    """
    ids, is_known = bags.draws_of(positives, negatives, items.shape[0])
    queries, items = widened(queries), widened(items)
    if negatives.ndim == 1:
        own = (queries * items[ids[:, 0]]).sum(1, keepdim=True)
        dots = torch.cat([own, queries @ items[negatives.clamp(0, items.shape[0] - 1)].T], 1)
    else:
        dots = (queries[:, None] * items[ids]).sum(2)
    return -bags.logits_of(dots / temperature, ids, is_known, log_q).log_softmax(1)[:, 0]


@sampled_softmax.fake
def _(queries: Tensor, items: Tensor, negatives: Tensor, temperature: float, **rest: Any) -> Tensor:
    shapes = Shapes()
    shapes.expect("queries", queries, "tokens width", FLOATS)
    shapes.expect("items", items, "items width", "queries")
    shapes.expect("positives", rest["positives"], "tokens", INTEGERS)
    shapes.expect("negatives", negatives, "K" if negatives.ndim == 1 else "tokens K", INTEGERS)
    shapes.expect("log_q", rest["log_q"], "items", FLOATS)
    at_least("the number of items", shapes["items"], 1)
    fits_int32("the number of items", shapes["items"] + 1)
    if fails(temperature > 0):
        raise ArgumentError(f"temperature is {temperature}, but must be above 0")
    return queries.new_empty(shapes["tokens"], dtype=wide(queries.dtype))


@sampled_softmax.bounds
def _(items: Tensor, positives: Tensor, negatives: Tensor, **_: Any) -> Iterator[Bound]:
    for name, ids in ("positives", positives), ("negatives", negatives):
        yield Bound(name, ids, items.shape[0] - 1, "the last row of items")


_SUITS = [
    dtypes(*KERNEL_FLOATS),
    Requirement(
        lambda call: len(call["negatives"].shape) == 2,
        "shared negatives are one matrix product, which the reference makes",
    ),
]
sampled_softmax.kernel(
    "bags", requires=[on_cpu(), *_SUITS], backward=bags.backward, saves=("logits", "shares")
)(bags.forward)
sampled_softmax.kernel(
    "triton",
    requires=[gpu(), *_SUITS, at_most("queries", 1, kernel.WIDEST)],
    backward=kernel.backward,
    saves=("logits", "shares", "slopes"),
    replay=True,
)(kernel.forward)


def _sample(make: Any, tokens: int, count: int, width: int, drawn: int) -> dict[str, Any]:
    given = {"queries": make(tokens, width), "items": make(count, width, scale=width**-0.5)}
    ids = make.randint(0, count, (tokens, drawn + 1))
    return given | {"positives": ids[:, 0].contiguous(), "negatives": ids[:, 1:].contiguous()}


@sampled_softmax.samples
def _(make: Any) -> Iterator[Any]:
    yield _sample(make, 9, 13, 50, 37) | {"log_q": make(13), "temperature": 0.3}
    popular = _sample(make, 12, 5, 24, 150)
    yield popular | {"negatives": popular["negatives"].clamp(1, 2).int()}
    yield _sample(make, 3, 20, 600, 5) | {"temperature": 0.05}
    yield _sample(make, 6, 9, 16, 0) | {"negatives": make.randint(0, 9, (7,)), "log_q": make(9)}
    yield _sample(make, 2, 1, 8, 3)
    yield _sample(make, 2, 3, 8, 0)
    yield _sample(make, 0, 3, 8, 4)


@sampled_softmax.workloads
def _(make: Any) -> Iterator[Any]:
    for tokens, count, width in (20_000, 4000, 64), (30_000, 200_000, 256):
        yield _sample(make, tokens, count, width, 100)


@sampled_softmax.flops
def _(queries: Tensor, negatives: Tensor, **_: Any) -> float:
    return 2 * queries.numel() * (negatives.shape[-1] + 1)

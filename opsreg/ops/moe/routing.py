"""The router of a mixture of experts."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opsreg.declare import op
from opsreg.errors import ArgumentError
from opsreg.kernels.moe import routing as kernel
from opsreg.ops.expect import FLOATS, KERNEL_FLOATS, Shapes, fails
from opsreg.ops.ranges import wide, widened
from opsreg.registry.requirements import at_most, dtypes, gpu


@op("opsreg::topk_softmax", keep_dtype=("logits",))
def topk_softmax(logits: Tensor, k: int, *, renormalize: bool = False) -> tuple[Tensor, Tensor]:
    """The k greatest of softmax(logits) [T, E] in float32, and their experts in int32.

    Both are [T, k], from the greatest down, and a tie goes to the lower expert. With `renormalize`
    a token's k weights sum to 1.
    """
    scores = widened(logits)
    indices = scores.sort(dim=1, descending=True, stable=True).indices[:, :k]
    weights = (
        scores.gather(1, indices).softmax(1)
        if renormalize
        else scores.softmax(1).gather(1, indices)
    )
    return weights.contiguous(), indices.int().contiguous()


@topk_softmax.fake
def _(logits: Tensor, k: int, **_: Any) -> tuple[Tensor, Tensor]:
    Shapes().expect("logits", logits, "tokens experts", FLOATS)
    if fails(k >= 1) or fails(k <= logits.shape[1]):
        raise ArgumentError(f"k is {k}, but must be 1 to the experts of logits, {logits.shape[1]}")
    shape = logits.shape[0], k
    weights = logits.new_empty(shape, dtype=wide(logits.dtype))
    return weights, logits.new_empty(shape, dtype=torch.int32)


topk_softmax.kernel(
    "triton",
    requires=[gpu(), dtypes(*KERNEL_FLOATS), at_most("logits", 1, kernel.MOST_EXPERTS)],
    backward=kernel.backward,
    saves=("shares", "chosen"),
    replay=True,
)(kernel.forward)


@topk_softmax.samples
def _(make: Any) -> Iterator[Any]:
    yield make(9, 60), 3
    yield {"logits": make(40, 7).round(), "k": 7, "renormalize": True}
    yield {"logits": make(3, 1000, scale=30), "k": 2, "renormalize": True}
    yield make(0, 8), 1

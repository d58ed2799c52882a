"""Softmax against one fixed score of each row, its *anchor*, in place of a running maximum.

Nothing is then rescaled between a tile's two products. The anchor is the greatest score of one
tile, so the greatest weight is at least 1 and may be far more. That costs no digits in a type with
float32's exponent, and the caller starts again if a sum is not `is_in_range`.
"""

from opsreg._triton import tl, triton
from opsreg.kernels.products import multiply_deep

_LARGEST_SUM = tl.constexpr(2.0**96)
"""Later keys may fade it by 2^-126, which is 0. What is then lost is under float32's rounding."""


@triton.jit
def anchored(state, scores, factor):
    return tl.maximum(state[0], tl.max(scores, 1) * factor), state[1], state[2]


@triton.jit
def add_anchored(state, scores, factor, v, TF32: tl.constexpr):
    anchor, total, acc = state
    weights = tl.exp2(scores * factor - anchor[:, None])
    if v.dtype == tl.bfloat16:
        # No weight is exactly 1, so the error of one that dominates cancels only if the sum has it
        # too. This is Veltkamp's rounding to 8 bits, which is faster here than a cast.
        weights = tl.fma(weights, -65536.0, weights * 65537.0)
    return anchor, total + tl.sum(weights, 1), multiply_deep(weights.to(v.dtype), v, acc, TF32)


@triton.jit
def is_in_range(state):
    """Of every row. NaN is not."""
    return tl.min((state[1] + tl.sum(tl.abs(state[2]), 1) < _LARGEST_SUM).to(tl.int32)) == 1

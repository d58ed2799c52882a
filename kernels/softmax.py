"""Online softmax in base 2. A state is each row's greatest score `row_max`, its sum of weights
`row_sum` and its sum of weighted values `acc`, the last two relative to the first.
"""

from opsreg._triton import tl, triton
from opsreg.kernels.products import multiply

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def start_softmax(ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """The greatest score starts finite, so that scores of -∞ give weights of 0 and not NaN."""
    row_max = tl.full((ROWS,), -3e38, tl.float32)
    return row_max, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)


@triton.jit
def weigh_keys(row_max, scores, factor):
    """The new maximum, the keys' weights, and the factor that rescales the sums so far.

    The scores are yet to be multiplied by a positive `factor`, which here costs nothing.
    """
    new_max = tl.maximum(row_max, tl.max(scores, 1) * factor)
    return new_max, tl.exp2(scores * factor - new_max[:, None]), tl.exp2(row_max - new_max)


@triton.jit
def add_keys(state, scores, values, PASSES: tl.constexpr):
    row_max, row_sum, acc = state
    new_max, weights, rescale = weigh_keys(row_max, scores, 1.0)
    acc = multiply(weights.to(values.dtype), values, acc * rescale[:, None], PASSES)
    return new_max, row_sum * rescale + tl.sum(weights, 1), acc


@triton.jit
def finish_row(row_max, row_sum, sink):
    """The factor that makes `acc` a mean, and log2 Σ 2^score. A row without keys gives 0 and -∞.

    The `sink` is one more score, whose value is zero.
    """
    new_max = tl.maximum(row_max, sink)
    rescale = tl.exp2(row_max - new_max)
    row_sum = row_sum * rescale + tl.exp2(sink - new_max)
    divisor = tl.where(row_sum == 0, 1.0, row_sum)
    return rescale / divisor, tl.where(row_sum == 0, -float("inf"), new_max + tl.log2(divisor))

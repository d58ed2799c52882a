"""Online softmax in base 2. A row's state is its greatest score, its sum of weights and its sum of
weighted values, the last two relative to the first.
"""

from opsreg._triton import tl, triton
from opsreg.kernels.products import multiply

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def start_softmax(ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """The greatest score starts finite, so that scores of -∞ give weights of 0 and not NaN."""
    top = tl.full((ROWS,), -3e38, tl.float32)
    return top, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)


@triton.jit
def weigh_keys(top, scores, factor):
    """The new greatest score, the keys' weights, and by what the older ones fade.

    The scores are yet to be multiplied by a positive `factor`, which here costs nothing.
    """
    new_top = tl.maximum(top, tl.max(scores, 1) * factor)
    return new_top, tl.exp2(scores * factor - new_top[:, None]), tl.exp2(top - new_top)


@triton.jit
def add_keys(state, scores, values, PASSES: tl.constexpr):
    top, total, acc = state
    new_top, weights, fade = weigh_keys(top, scores, 1.0)
    acc = multiply(weights.to(values.dtype), values, acc * fade[:, None], PASSES)
    return new_top, total * fade + tl.sum(weights, 1), acc


@triton.jit
def finish_softmax(state):
    """The weighted mean and log2 Σ 2^score. A row without keys gives 0 and -∞."""
    top, total, acc = state
    divisor = tl.where(total == 0, 1.0, total)
    return acc / divisor[:, None], tl.where(total == 0, -float("inf"), top + tl.log2(divisor))

"""A tile's scores, with the soft cap, slopes and sinks of a `Scoring`."""

from opsreg._triton import tl, triton
from opsreg.kernels.pieces import row_products
from opsreg.kernels.softmax import LOG2_E

_RUN = tl.constexpr(128)


@triton.jit
def key_products(q, k, TF32: tl.constexpr):
    """`row_products`. In full float32 a latent is summed in runs, as one would lose digits."""
    RUNS: tl.constexpr = q[0].shape[1] // _RUN
    if q[0].dtype == tl.float32 and not TF32 and RUNS > 2:
        left = tl.permute(tl.reshape(q[0], (q[0].shape[0], RUNS, _RUN)), (1, 0, 2))
        right = tl.permute(tl.reshape(k[0], (k[0].shape[0], RUNS, _RUN)), (1, 2, 0))
        products = tl.sum(tl.dot(left, right, input_precision="ieee"), 0)
        if len(q) > 1:
            products = tl.fma(row_products((q[1],), (k[1],), False), 1.0, products)
        return products
    else:
        return row_products(q, k, TF32)


@triton.jit
def _tanh(x):
    """Near 0 the quotient would cancel, and a soft cap magnifies that."""
    y = x * x
    series = x + x * y * (-1 / 3 + y * (2 / 15 + y * (-17 / 315 + y * (62 / 2835))))
    return tl.where(y < 0.0625, series, 1.0 - 2.0 / (tl.exp2(x * (2 * LOG2_E)) + 1.0))


@triton.jit
def score_factor(s):
    """What `scored` leaves to the softmax, where a positive factor costs nothing."""
    if s.slopes is not None or not s.POSITIVE:
        return 1.0
    else:
        return (s.softcap if s.CAPPED else s.scale) * LOG2_E


@triton.jit
def scored(products, s, head, behind):
    """In base 2, but for `score_factor`. Each key is so far `behind` each query."""
    scores = _tanh(products * (s.scale / s.softcap)) if s.CAPPED else products
    if s.slopes is not None or not s.POSITIVE:
        scores *= (s.softcap if s.CAPPED else s.scale) * LOG2_E
    if s.slopes is not None:
        slope = tl.load(s.slopes + head).to(tl.float32) * LOG2_E
        scores -= slope[:, None] * tl.abs(behind).to(tl.float32)
    return scores


@triton.jit
def sink_of(s, head, counts):
    """In base 2. Of the programs that share a row, it `counts` in one."""
    sink = -float("inf")
    if s.sinks is not None:
        sink = tl.where(counts, tl.load(s.sinks + head).to(tl.float32) * LOG2_E, -float("inf"))
    return sink

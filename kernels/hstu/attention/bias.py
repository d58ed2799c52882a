"""The relative position and time bias of a tile, and its gradients.

Both cost more than a head's products, and are the same for all heads. So a program with a bias
takes several heads, and adds up their scores' gradients before it sorts those into the tables.
"""

import math

import torch
from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import clamp
from opsreg.kernels.hstu.attention.problem import TIME_BUCKET_STEP

COPIES = 128
"""Of the time table's gradient, so that programs seldom wait for each other's atomic sums."""

_COPIES = tl.constexpr(COPIES)
_BUCKETS_IN_1024_OCTAVES = tl.constexpr(round(1024 * math.log(2) / TIME_BUCKET_STEP))
_SUMMED_BY_ROW = tl.constexpr(3)


def bucket_edges(time_bias: Tensor) -> Tensor:
    """The least gap in each time bucket."""
    buckets = int(time_bias.shape[0])
    steps = torch.arange(buckets, dtype=torch.float64, device=time_bias.device)
    return (steps * TIME_BUCKET_STEP).exp()


@triton.jit
def load_times(times, start, index, count):
    return tl.load(times + start + index, index < count, other=0).to(tl.int64)


@triton.jit
def paged_times(bias, table, pages, k_start, j, past, length, PAGE: tl.constexpr):
    """Of the keys `j`, whose first `past` lie in the pages that `table` lists."""
    page = tl.load(table + j // PAGE, j < past, other=-1).to(tl.int64)
    exists = (page >= 0) & (page < pages)
    cached = tl.load(bias.time_cache + page * PAGE + j % PAGE, exists, other=0)
    own = tl.load(bias.k_times + k_start + (j - past), (j >= past) & (j < length), other=0)
    return tl.where(j < past, cached.to(tl.int64), own.to(tl.int64))


@triton.jit
def _gather(table, index, FAST: tl.constexpr):
    """For `tl.load` Triton would move the tile out of the products' layout and back."""
    if FAST:
        dtype: tl.constexpr = table.dtype.element_ty
        return tl.inline_asm_elementwise(
            _load_of(dtype, 0), _load_of(dtype, 1), [(table + index).to(tl.int64, bitcast=True)],
            dtype=table.dtype.element_ty, is_pure=True, pack=1,
        )
    else:
        return tl.load(table + index)


@triton.constexpr_function
def _load_of(dtype, part):
    bits = dtype.primitive_bitwidth
    register = {16: "h", 32: "r", 64: "l"}[bits]
    return (f"ld.global.nc.b{bits} $0, [$1];", f"={register},l")[part]


@triton.jit
def time_bucket(gap, edges, BUCKETS: tl.constexpr, FAST: tl.constexpr):
    """Exact: a rough logarithm only picks the nearest edge, with which the gap is compared."""
    gap = gap.to(tl.float64)
    # A float's leading bits are its logarithm, here in 256ths, or up to 0.09 less.
    octaves = ((gap.to(tl.int64, bitcast=True) >> 44).to(tl.int32) & 0x7FFFF) - 1023 * 256
    nearest = clamp(octaves * _BUCKETS_IN_1024_OCTAVES + (5 << 15) >> 18, 0, BUCKETS - 1)
    is_below = tl.abs(gap) < _gather(edges, nearest, FAST)
    return tl.maximum(nearest - is_below.to(tl.int32), 0)


@triton.jit
def _position_index(distance, POSITIONS: tl.constexpr):
    return clamp(distance + POSITIONS // 2, 0, POSITIONS - 1)


@triton.jit
def half_bias(bias, distance, gap, FAST: tl.constexpr):
    """Half of each score's bias, and its time bucket."""
    total, bucket = 0.0, 0
    if bias.times is not None:
        bucket = time_bucket(gap, bias.edges, bias.BUCKETS, FAST)
        total = _gather(bias.times, bucket, FAST).to(tl.float32)
    if bias.positions is not None:
        at = _position_index(distance, bias.POSITIONS)
        own = _gather(bias.positions, at, FAST).to(tl.float32)
        total = own if bias.times is None else total + own
    return 0.5 * total, bucket


@triton.jit
def add_by_position(sums, d, corner, POSITIONS: tl.constexpr):
    """Adds each d[i, j] to the sum at the distance `corner` + j - i."""
    ROWS: tl.constexpr = d.shape[0]
    COLUMNS: tl.constexpr = d.shape[1]
    column = tl.arange(0, COLUMNS)
    j = tl.arange(0, ROWS)[:, None] + column[None, :]
    skewed = tl.gather(d, j % COLUMNS, 1)
    for wraps in tl.static_range((ROWS + 2 * COLUMNS - 2) // COLUMNS):
        own = tl.sum(tl.where(j // COLUMNS == wraps, skewed, 0.0), 0)
        at = _position_index(corner + column - wraps * COLUMNS, POSITIONS)
        tl.atomic_add(sums + at, own, own != 0, sem="relaxed")


@triton.jit
def add_by_bucket(copies, d, bucket, BUCKETS: tl.constexpr):
    """Adds each d to its bucket's sum. Away from the diagonal a row of a tile spans few buckets."""
    sums = copies + tl.program_id(0) % _COPIES * BUCKETS
    last = tl.max(tl.where(d != 0, bucket, 0), 1)
    before_last = last[:, None] - bucket
    for n in tl.static_range(_SUMMED_BY_ROW):
        own = tl.sum(tl.where(before_last == n, d, 0.0), 1)
        tl.atomic_add(sums + last - n, own, own != 0, sem="relaxed")
    is_left = (before_last >= _SUMMED_BY_ROW) & (d != 0)
    if tl.max(is_left.to(tl.int32)) > 0:
        tl.atomic_add(sums + bucket, d, is_left, sem="relaxed")

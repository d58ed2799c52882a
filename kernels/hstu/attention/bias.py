"""The relative position and time bias of a tile, and its gradients."""

import math

import torch
from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import clamp
from opsreg.kernels.hstu.attention.problem import TIME_BUCKET_STEP

BUCKETS_PER_OCTAVE = tl.constexpr(math.log(2) / TIME_BUCKET_STEP)


def bucket_edges(time_bias: Tensor) -> Tensor:
    """The least gap in each time bucket."""
    buckets = int(time_bias.shape[0])
    steps = torch.arange(buckets, dtype=torch.float64, device=time_bias.device)
    return (steps * TIME_BUCKET_STEP).exp()


@triton.jit
def load_times(times, start, index, count):
    return tl.load(times + start + index, index < count, other=0).to(tl.int64)


@triton.jit
def time_bucket(gap, edges, BUCKETS: tl.constexpr):
    """Exact: the fast logarithm only picks the nearest edge, with which the gap is compared."""
    gap = tl.maximum(tl.abs(gap.to(tl.float64)), 1.0)
    nearest = (tl.log2(gap.to(tl.float32)) * BUCKETS_PER_OCTAVE + 0.5).to(tl.int32)
    nearest = clamp(nearest, 0, BUCKETS - 1)
    return nearest - (gap < tl.load(edges + nearest)).to(tl.int32)


@triton.jit
def position_index(distance, POSITIONS: tl.constexpr):
    return clamp(distance + POSITIONS // 2, 0, POSITIONS - 1)


@triton.jit
def diagonals(BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Every j - i of a tile, and some more to make a power of two."""
    COUNT: tl.constexpr = 2 * max(BLOCK_M, BLOCK_N)
    return tl.arange(0, COUNT) - (BLOCK_M - 1)


@triton.jit
def sum_diagonals(d, distance):
    """The sum of the d[i, j] at each distance j - i."""
    j = tl.arange(0, d.shape[0])[:, None] + distance[None, :]
    skewed = tl.gather(d, clamp(j, 0, d.shape[1] - 1), 1)
    return tl.sum(tl.where((j >= 0) & (j < d.shape[1]), skewed, 0.0), 0)


@triton.jit
def add_by_bucket(sums, d, bucket, counted):
    """Adds each d to its bucket's sum. A tile spans few buckets, so this beats atomics."""
    slot = tl.arange(0, sums.shape[0])
    lowest = tl.min(tl.where(counted, bucket, sums.shape[0]))
    for b in range(lowest, tl.max(tl.where(counted, bucket, -1)) + 1):
        sums += tl.where(slot == b, tl.sum(tl.where(bucket == b, d, 0.0)), 0.0)
    return sums

"""A table with a row for each tile, so that the attention kernels start without a search."""

import torch
from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import clamp, program_range
from opsreg.kernels.hstu.attention.problem import Problem
from opsreg.kernels.jagged.search import span
from opsreg.kernels.launch import launch, packed
from opsreg.kernels.scheduling import BLOCK, jagged_tile_count, jagged_tiles

LONGEST = 2**29
"""The longest sequence. Positions, and sums of a few of them, are 32-bit inside the kernels."""

FIELDS = tl.constexpr(8)
FIRST, Q_START, QUERIES, K_START, LENGTH, TARGETS, CONTEXT = (tl.constexpr(n) for n in range(7))
MOST = tl.constexpr(LONGEST)


@triton.jit(do_not_specialize=["q_rows", "k_rows", "batch", "tiles", "size", "of_keys"])
def _plan_kernel(
    q_offsets, k_offsets, num_targets, context_lengths, plan, q_rows, k_rows, batch, tiles, context,
    size, of_keys,
):
    tile = program_range(0, BLOCK)
    # A sequence's first keys and last queries have the most work.
    if of_keys != 0:
        sequence, first = jagged_tiles(k_offsets, batch, k_rows, size, False)
    else:
        sequence, first = jagged_tiles(q_offsets, batch, q_rows, size, True)
    q_start, queries = span(q_offsets, sequence, batch, q_rows)
    k_start, length = span(k_offsets, sequence, batch, k_rows)

    # Rows outside all sequences meet no rows of the other side, so zeros are written to them.
    real = (sequence >= 0) & (sequence < batch)
    queries = tl.where(real | (of_keys == 0), queries, 0)
    length = tl.where(real | (of_keys != 0), length, 0)
    targets, contexts = tl.zeros_like(tile), tl.zeros_like(tile) + context
    if num_targets is not None:
        targets += tl.load(num_targets + sequence, real, other=0)
    if context_lengths is not None:
        contexts += tl.load(context_lengths + sequence, real, other=0)

    row, listed = plan + tile * FIELDS, tile < tiles
    tl.store(row + FIRST, tl.where(first < 0, MOST, tl.minimum(first, MOST)), listed)
    tl.store(row + Q_START, q_start, listed)
    tl.store(row + QUERIES, tl.minimum(queries, MOST), listed)
    tl.store(row + K_START, k_start, listed)
    tl.store(row + LENGTH, tl.minimum(length, MOST), listed)
    tl.store(row + TARGETS, clamp(targets, 0, MOST), listed)
    tl.store(row + CONTEXT, clamp(contexts, 0, MOST), listed)


def plan_tiles(p: Problem, tile: int, *, of_keys: bool = False) -> Tensor:
    """Tiles of `tile` queries, or keys, in the order in which they should start."""
    batch, q_rows, k_rows = p.offsets.shape[0] - 1, p.q.shape[0], p.k.shape[0]
    tiles, programs = jagged_tile_count(k_rows if of_keys else q_rows, batch, tile)
    plan = p.q.new_empty(tiles, 8, dtype=torch.int64)
    launch(
        _plan_kernel, (programs,),
        packed(p.q_offsets), packed(p.offsets), packed(p.num_targets), packed(p.context_lengths),
        plan, q_rows, k_rows, batch, tiles, p.context, tile, int(of_keys),
    )
    return plan

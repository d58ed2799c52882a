"""What HSTU's schedule holds of each tile: its sequence, and its walk over the mask."""

from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import block_range, clamp
from opsreg.kernels.hstu.attention.mask import as_count, group_size, walk_keys, walk_queries
from opsreg.kernels.hstu.attention.problem import Problem
from opsreg.kernels.jagged.search import span
from opsreg.kernels.launch import packed
from opsreg.kernels.tiling import jagged_tiles, new_schedule, write_tiles
from opsreg.launching import launch

_COLUMNS = 16
_ROW, _BLOCK = tl.constexpr(_COLUMNS), tl.constexpr(128)


@triton.jit(do_not_specialize=["q_rows", "k_rows", "batch", "log_tile", "log_step", "of_keys"])
def _schedule_kernel(
    q_offsets, k_offsets, num_targets, context_lengths, schedule, q_rows, k_rows, batch,
    context, window, full_tail, log_tile, log_step, of_keys, cached_lengths, capacity,
    GROUP: tl.constexpr,
):
    """Each program lists the tiles of one sequence."""
    number, of_keys = tl.program_id(0).to(tl.int64) - 1, of_keys - tl.program_id(1)
    q_start, queries = span(q_offsets, number, batch, q_rows)
    k_start, length = span(k_offsets, number, batch, k_rows)
    # Rows outside all sequences meet no rows of the other side, so zeros are written to them.
    real = (number >= 0) & (number < batch)
    if cached_lengths is not None:
        length += clamp(tl.load(cached_lengths + number, real, other=0).to(tl.int64), 0, capacity)
    queries = as_count(tl.where(real | (of_keys == 0), queries, 0))
    length = as_count(tl.where(real | (of_keys != 0), length, 0))
    targets, contexts = tl.zeros_like(number), tl.zeros_like(number) + context
    if num_targets is not None:
        targets += tl.load(num_targets + number, real, other=0)
    if context_lengths is not None:
        contexts += tl.load(context_lengths + number, real, other=0)
    sequence = length, as_count(targets), as_count(contexts), as_count(window), as_count(full_tail)

    log_tile, log_step = as_count(log_tile), as_count(log_step)
    if of_keys != 0:
        start, stop = jagged_tiles(k_offsets, number, batch, k_rows, log_tile)
    else:
        start, stop = jagged_tiles(q_offsets, number, batch, q_rows, log_tile)
    tile_size = 1 << log_tile
    for block in range(start, stop, _BLOCK):
        tile = block_range(block, _BLOCK)
        # A sequence's first keys and last queries have the most work, so they start first.
        first = as_count(tl.where(of_keys != 0, tile - start, stop - 1 - tile) << log_tile)
        if of_keys != 0:
            walk = walk_queries(first, first + tile_size - 1, sequence, queries, log_step, GROUP)
        else:
            i = first + (length - queries)
            walk = walk_keys(i, i + tile_size - 1, sequence, log_step, GROUP)
        fields = (first, q_start, queries, k_start) + sequence[:3] + walk + (number, 0)
        side = schedule + tl.program_id(1) * _ROW
        write_tiles(side, tile, stop, fields, tl.num_programs(1) * _ROW)


@triton.jit
def _count(row, n):
    return tl.load(row + n).to(tl.int32)


@triton.jit
def read_tile(schedule, tile, window, full_tail):
    """(first, q_start, queries, k_start, sequence, walk). An idle tile begins past its rows."""
    row = schedule + tile.to(tl.int64) * _ROW
    sequence = _count(row, 4), _count(row, 5), _count(row, 6), as_count(window), as_count(full_tail)
    walk = (
        _count(row, 7), _count(row, 8), _count(row, 9), _count(row, 10), _count(row, 11),
        _count(row, 12),
    )
    return _count(row, 0), tl.load(row + 1), _count(row, 2), tl.load(row + 3), sequence, walk


@triton.jit
def read_sequence(schedule, tile):
    """Which of the batch a tile belongs to."""
    return tl.load(schedule + tile.to(tl.int64) * _ROW + 13)


@triton.jit
def counter_in(schedule):
    """A zero, at which a persistent kernel's programs count the tiles that they have taken."""
    return schedule + 14


def schedule_tiles(
    p: Problem, tile_size: int, step: int, *, of_keys: bool, by_turns: bool = False
) -> Tensor:
    """Tiles of `tile_size` queries, or keys, in the order in which they should start.

    With `by_turns` a row has two: a tile of keys, and one of as many queries.
    """
    batch, q_rows, k_rows = p.offsets.shape[0] - 1, p.q.shape[0], p.k.shape[0]
    sides = 2 if by_turns else 1
    schedule = new_schedule(p.offsets, k_rows if of_keys else q_rows, tile_size, sides * _COLUMNS)
    cached = (None, None) if p.paged is None else (packed(p.paged.lengths), p.paged.capacity)
    launch(
        _schedule_kernel, (batch + 2, sides),
        packed(p.q_offsets), packed(p.offsets), packed(p.num_targets), packed(p.context_lengths),
        schedule, q_rows, k_rows, batch, p.context, p.window, p.full_tail,
        tile_size.bit_length() - 1, step.bit_length() - 1, int(of_keys), *cached,
        GROUP=group_size(p),
    )
    return schedule

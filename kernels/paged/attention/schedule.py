"""What paged attention's schedule holds of each tile: its sequence, and its place there."""

from typing import Any

from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import block_range, clamp
from opsreg.kernels.jagged.search import span
from opsreg.kernels.launch import packed
from opsreg.kernels.tiling import jagged_tiles, new_schedule, write_tiles
from opsreg.launching import launch

_COLUMNS = 5
_ROW, _BLOCK = tl.constexpr(_COLUMNS), tl.constexpr(128)


@triton.jit(do_not_specialize=["rows", "batch", "capacity", "log_tile"])
def _schedule_kernel(
    offsets, lengths, schedule, rows, batch, capacity, log_tile, GROUP: tl.constexpr
):
    sequence = tl.program_id(0).to(tl.int64) - 1
    q_start, queries = span(offsets, sequence, batch, rows)
    length = tl.load(lengths + sequence, (sequence >= 0) & (sequence < batch), other=0)
    length = clamp(length.to(tl.int64), 0, capacity)
    start, stop = jagged_tiles(offsets, sequence, batch, rows, log_tile, GROUP)
    for block in range(start, stop, _BLOCK):
        tile = block_range(block, _BLOCK)
        first = (stop - 1 - tile) << log_tile  # Later queries have more keys, so they start first.
        write_tiles(schedule, tile, stop, (first, sequence, q_start, queries, length), _ROW)


@triton.jit
def read_tile(schedule, tile):
    """(first, sequence, q_start, queries, length). An idle tile begins past its rows."""
    row = schedule + tile.to(tl.int64) * _ROW
    queries, length = tl.load(row + 3).to(tl.int32), tl.load(row + 4).to(tl.int32)
    return tl.load(row), tl.load(row + 1), tl.load(row + 2), queries, length


def schedule_tiles(
    offsets: Tensor, lengths: Tensor, rows: Any, capacity: Any, tile_size: int, group: int
) -> Tensor:
    """A tile has `tile_size` pairs of a query and one of the `group` of heads."""
    schedule = new_schedule(offsets, rows * group, tile_size, _COLUMNS)
    launch(
        _schedule_kernel, (offsets.shape[0] + 1,),
        packed(offsets), packed(lengths), schedule, rows, lengths.shape[0], capacity,
        tile_size.bit_length() - 1, GROUP=group,
    )
    return schedule

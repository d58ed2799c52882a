"""Which queries a tile has, and which keys those see.

A sequence's *places* are its queries, once for each head of a group. The first tiles are one of
each sequence, so a step of decoding needs no search and has no idle tile before a busy one. Each
further tile goes to the sequence that owns the last place of a whole tile of the batch.
"""

from typing import Any

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import clamp
from opsreg.kernels.jagged.search import locate_rows, span


def count_tiles(tokens: Any, batch: Any, group: int, size: int) -> Any:
    """The rows before and after all sequences count as two more."""
    return batch + 2 + tokens * group // size


@triton.jit
def find_tile(batch, tile, GROUP: tl.constexpr, SIZE: tl.constexpr):
    """(first place, sequence, q_start, queries, length). An idle tile's first place is negative."""
    count, tile = tl.cast(batch.sequences, tl.int64), tl.cast(tile, tl.int64)
    sequence, further = tl.where(tile == count + 1, -1, tile), tile - count - 2
    if further >= 0:
        token = (further * SIZE + SIZE - 1) // GROUP
        sequence, position, _ = locate_rows(batch.offsets, None, count, token)
        sequence = tl.where(position < 0, -1, sequence)
    q_start, queries = span(batch.offsets, sequence, count, batch.tokens)
    length = tl.load(batch.lengths + sequence, (sequence >= 0) & (sequence < count), other=0)
    length = clamp(length.to(tl.int64), 0, batch.capacity).to(tl.int32)
    nth = tl.where(further < 0, 0, tl.maximum(further - q_start * GROUP // SIZE + 1, 0))
    # Later queries have more keys, so they start first.
    first = (tl.cdiv(queries * GROUP, SIZE) - 1 - nth) * SIZE
    return first, sequence, q_start, queries.to(tl.int32), length


@triton.jit
def keys_seen(earliest, latest, length, window):
    """From which key, and up to which, the queries from position `earliest` to `latest` see any."""
    left, right = tl.cast(window[0], tl.int32), tl.cast(window[1], tl.int32)
    return tl.maximum(earliest - left, 0), clamp(latest + right + 1, 0, length)

"""Finds the sequence that owns a row, so that no grid needs a bound on the lengths.

Whatever the offsets hold, a search stays inside them and a span stays inside the rows.
"""

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import clamp


@triton.jit
def offset_at(offsets, addend, index):
    """`offsets[index]`, plus `addend[index]` if that is given."""
    offset = tl.load(offsets + index).to(tl.int64)
    if addend is not None:
        offset += tl.load(addend + index)
    return offset


@triton.jit
def locate_rows(offsets, addend, batch, row):
    """Each row's sequence, its position there, and whether it lies in any sequence at all."""
    sequence = row * 0
    remaining = tl.cast(batch, tl.int32) + 1
    while remaining > 1:
        middle = sequence + remaining // 2
        sequence = tl.where(offset_at(offsets, addend, middle) <= row, middle, sequence)
        remaining -= remaining // 2
    position = row - offset_at(offsets, addend, sequence)
    return sequence, position, (position >= 0) & (sequence < batch)


@triton.jit
def span(offsets, sequence, batch, rows):
    """A sequence's first row and length. -1 and `batch` are the rows before and after them all."""
    start = tl.load(offsets + sequence, mask=sequence >= 0, other=0).to(tl.int64)
    end = tl.load(offsets + sequence + 1, mask=sequence < batch, other=0).to(tl.int64)
    start = clamp(start, 0, rows)
    return start, clamp(tl.where(sequence < batch, end, rows), start, rows) - start

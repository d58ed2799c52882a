"""The mask as intervals, and the walk over the tiles that it leaves anything in.

Query i sees the keys low <= j < high (its past, or all history for a context token) and
own <= j <= i (itself, or its group of targets). A `sequence` is (length, targets, context).

A walk covers [begin, end) in tiles. One run of them is clear and needs no mask, one is a gap that
the mask empties, and the rest are masked. A kernel takes the WHOLE walk in one loop, or peels it
into a loop over the CLEAR tiles and one over the MASKED ones.
"""

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import clamp

CLEAR, MASKED, WHOLE = (tl.constexpr(n) for n in range(3))


@triton.jit
def _first_of_rank(rank, shift):
    return tl.where(rank > 0, rank + shift, 0)


@triton.jit
def _ranks(sequence):
    """How far positions lie above their ranks, and the rank at which the targets begin."""
    length, targets, context = sequence
    shift = tl.maximum(context - 1, 0)
    return shift, length - shift - targets


@triton.jit
def visible_keys(i, sequence, window, full_tail, GROUP: tl.constexpr):
    """(low, high, own, i). GROUP is 0 where targets share a rank, or else their group size."""
    length, _, context = sequence
    shift, m = _ranks(sequence)
    i = clamp(i, 0, length - 1)
    p = tl.maximum(i - shift, 0)
    rank = tl.minimum(p, m) if GROUP == 0 else p
    windowed = (window > 0) & ((full_tail == 0) | (rank < m - full_tail))
    low = tl.where(windowed, _first_of_rank(rank - window, shift), 0)
    high = _first_of_rank(tl.where((context > 0) & (rank == 0), m, tl.minimum(p, m)), shift)
    own = i
    if GROUP > 1:
        group_start = tl.maximum(_first_of_rank(p - (p - m) % GROUP, shift), low)
        own = tl.where((p >= m) & (p > 0), group_start, i)
    return low, high, own, i


@triton.jit
def is_allowed(visible, j, QUERY_AXIS: tl.constexpr):
    low, high, own, i = visible
    low, high = tl.expand_dims(low, 1 - QUERY_AXIS), tl.expand_dims(high, 1 - QUERY_AXIS)
    own, i = tl.expand_dims(own, 1 - QUERY_AXIS), tl.expand_dims(i, 1 - QUERY_AXIS)
    j = tl.expand_dims(j, QUERY_AXIS)
    return ((j >= low) & (j < high)) | ((j >= own) & (j <= i))


@triton.jit
def _walk(begin, end, clear_begin, clear_end, gap_begin, gap_end, BLOCK: tl.constexpr):
    """(first tile, clear run's start, its length, gap's start, its length, masked tiles)."""
    first = tl.maximum(begin, 0) // BLOCK
    last = tl.maximum(tl.cdiv(tl.maximum(end, 0), BLOCK), first)
    clear = clamp(tl.cdiv(tl.maximum(clear_begin, 0), BLOCK), first, last)
    clear_count = clamp(tl.maximum(clear_end, 0) // BLOCK, clear, last) - clear
    gap = clamp(tl.cdiv(tl.maximum(gap_begin, 0), BLOCK), first, last)
    gap_count = clamp(tl.maximum(gap_end, 0) // BLOCK, gap, last) - gap
    return first, clear, clear_count, gap, gap_count, last - first - clear_count - gap_count


@triton.jit
def walk_keys(visible, length, is_idle, BLOCK: tl.constexpr):
    """The key tiles that a tile of queries sees. The gap is other queries' targets."""
    low, high, own, i = visible
    end = tl.where(is_idle, 0, tl.minimum(tl.max(tl.maximum(high, i + 1)), length))
    return _walk(tl.min(low), end, tl.max(low), tl.min(high), tl.max(high), tl.min(own), BLOCK)


@triton.jit
def walk_queries(
    j_first, j_last, sequence, queries, window, full_tail, is_idle,
    GROUP: tl.constexpr, BLOCK: tl.constexpr,
):
    """The query tiles that see keys j_first to j_last. The gap follows the context tokens."""
    length, _, context = sequence
    shift, m = _ranks(sequence)
    history = _first_of_rank(m, shift)
    reach_first = tl.maximum(j_first - shift, 0) + window + 1
    reach_last = tl.maximum(j_last - shift, 0) + window + 1

    reaches_all = (window == 0) | (full_tail > 0)
    if GROUP == 0:
        reaches_all |= reach_last > m
    end = tl.where(reaches_all, length, reach_last + shift)
    end = tl.minimum(tl.where(j_first < history, end, j_last + 1 + GROUP), length)
    begin = tl.where((context > 0) & (j_first < history), 0, j_first)
    clear_end = tl.where(window == 0, length, tl.minimum(reach_first + shift, length))
    clear_end = tl.where(j_last < history, clear_end, 0)

    # Queries are numbered from the first one given, which in delta attention is not position 0.
    skip = length - queries
    end = tl.where(is_idle, 0, end - skip)
    return _walk(
        begin - skip, end, j_last + 1 - skip, clear_end - skip, context - skip, j_first - skip,
        BLOCK,
    )


@triton.jit
def step_count(walk, PART: tl.constexpr):
    return walk[2] if PART == CLEAR else walk[5] if PART == MASKED else walk[2] + walk[5]


@triton.jit
def tile_of_step(walk, step, PART: tl.constexpr, GAP_FIRST: tl.constexpr):
    """The tile, and whether it needs the mask."""
    first, clear, clear_count, gap, gap_count, _ = walk
    tile = first + step
    if PART == CLEAR:
        tile = clear + step
    elif PART == MASKED:
        if GAP_FIRST:
            tile += tl.where(tile >= gap, gap_count, 0)
        tile += tl.where(tile >= clear, clear_count, 0)
        if not GAP_FIRST:
            tile += tl.where(tile >= gap, gap_count, 0)
    else:
        tile += tl.where(tile >= gap, gap_count, 0)
    return tile, True if PART == MASKED else (tile < clear) | (tile >= clear + clear_count)

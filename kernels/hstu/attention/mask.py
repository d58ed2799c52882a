"""The mask as intervals, from a query's side and from a key's, and the walk over its tiles.

A `sequence` is (length, targets, context, window, full_tail). GROUP is 0 where targets share a
rank, or else their group size.

A walk covers [begin, end) in tiles. One run of them is clear and needs no mask, one is a gap that
the mask empties, and the rest are masked. A kernel takes the WHOLE walk in one loop, or peels it
into a loop over the CLEAR tiles and one over the MASKED ones. Clear tiles that lie IN_PAGES of a
cache get a third.
"""

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import clamp
from opsreg.kernels.hstu.attention.problem import Problem

LONGEST = 2**29
"""The longest sequence. Positions, and sums of a few of them, are 32-bit inside the kernels."""

_MOST = tl.constexpr(LONGEST)
IN_PAGES, CLEAR, MASKED, WHOLE = (tl.constexpr(n) for n in range(4))
HIDDEN = tl.constexpr(-1024.0)
"""A half score at which SiLU and its derivative are exactly 0, by either formula."""


def group_size(p: Problem) -> int:
    return min(int(p.target_group or 0), LONGEST)


@triton.jit
def as_count(x):
    return clamp(tl.cast(x, tl.int64), 0, _MOST).to(tl.int32)


@triton.jit
def _first_of_rank(rank, shift):
    return tl.where(rank > 0, rank + shift, 0)


@triton.jit
def _ranks(sequence):
    """How far positions lie above their ranks, and the rank at which the targets begin."""
    length, targets, context = sequence[:3]
    shift = tl.maximum(context - 1, 0)
    return shift, length - shift - targets


@triton.jit
def visible_keys(i, sequence, GROUP: tl.constexpr):
    """(low, high, own, i).

    Query i sees the keys low <= j < high (its past, or all history for a context token) and
    own <= j <= i (itself, or its group of targets).
    """
    length, _, context, window, full_tail = sequence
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
def sees(i, j, sequence, GROUP: tl.constexpr):
    """The mask, for a column of queries and a row of keys."""
    low, high, own, i = visible_keys(i, sequence, GROUP)
    return ((j >= low) & (j < high)) | ((j >= own) & (j <= i))


@triton.jit
def _viewers(j, sequence, GROUP: tl.constexpr):
    """(context, end, tail). Key j is seen by queries i < context, j <= i < end and i >= tail."""
    length, _, context, window, full_tail = sequence
    shift, m = _ranks(sequence)
    p, is_history = tl.maximum(j - shift, 0), j < _first_of_rank(m, shift)
    reaches_all = window == 0
    if GROUP == 0:
        reaches_all |= p + window >= m
    reach = tl.where(reaches_all, length, p + window + 1 + shift)
    own_end = j + 1
    if GROUP > 1:
        own_end = p + (GROUP - (p - m) % GROUP) + shift
        own_end = tl.where(full_tail > 0, own_end, tl.minimum(own_end, reach))
    tail = tl.maximum(_first_of_rank(m - full_tail, shift), j)
    return (
        tl.where(is_history, context, 0),
        tl.where(is_history, reach, own_end),
        tl.where(is_history & (full_tail > 0), tail, length),
    )


@triton.jit
def seen_among(j, queries, sequence, GROUP: tl.constexpr, below: tl.constexpr):
    """`is_seen`, in whatever form `below(queries, bound)` says which of them lie below a bound."""
    context, end, tail = _viewers(j, sequence, GROUP)
    allowed = below(queries, context) | (~below(queries, j) & below(queries, end))
    allowed |= ~below(queries, tail)
    if GROUP > 1:  # Context tokens that count as targets see only themselves.
        shift, m = _ranks(sequence)
        allowed &= ~below(queries, tl.where(m > 0, 0, shift + 1)) | below(queries, j + 1)
    return allowed


@triton.jit
def _is_below(i, bound):
    return i < bound


@triton.jit
def is_seen(j, i, sequence, GROUP: tl.constexpr):
    """The mask, for a column of keys and a row of queries. Past the length it may be anything."""
    return seen_among(j, i, sequence, GROUP, _is_below)


@triton.jit
def _walk(begin, end, clear_begin, clear_end, gap_begin, gap_end, log_step):
    """(first tile, clear run's start, its length, gap's start, its length, masked tiles)."""
    up = (1 << log_step) - 1
    first = tl.maximum(begin, 0) >> log_step
    last = tl.maximum((end + up) >> log_step, first)
    clear = clamp((clear_begin + up) >> log_step, first, last)
    clear_count = clamp(clear_end >> log_step, clear, last) - clear
    gap = clamp((gap_begin + up) >> log_step, first, last)
    gap_count = clamp(gap_end >> log_step, gap, last) - gap
    return first, clear, clear_count, gap, gap_count, last - first - clear_count - gap_count


@triton.jit
def walk_keys(i_first, i_last, sequence, log_step, GROUP: tl.constexpr):
    """The key tiles that queries i_first to i_last see. The gap is other queries' targets."""
    length, _, _context, _window, full_tail = sequence
    shift, m = _ranks(sequence)
    # The intervals only rise, except after the context tokens and where the full tail begins.
    turns = i_last, shift + 1, m - full_tail + shift - 1
    least_low, least_high, least_own, _i = visible_keys(i_first, sequence, GROUP)
    most_low, most_high = least_low, least_high
    for n in tl.static_range(3):
        low, high, own, _i = visible_keys(clamp(turns[n], i_first, i_last), sequence, GROUP)
        least_low, most_low = tl.minimum(least_low, low), tl.maximum(most_low, low)
        least_high, most_high = tl.minimum(least_high, high), tl.maximum(most_high, high)
        least_own = tl.minimum(least_own, own)
    end = tl.minimum(tl.maximum(most_high, i_last + 1), length)
    return _walk(least_low, end, most_low, least_high, most_high, least_own, log_step)


@triton.jit
def walk_queries(j_first, j_last, sequence, queries, log_step, GROUP: tl.constexpr):
    """The query tiles that see keys j_first to j_last. The gap follows the context tokens."""
    length, _, _context, _window, _full_tail = sequence
    shift, m = _ranks(sequence)
    history = _first_of_rank(m, shift)
    context, first_end, tail = _viewers(j_first, sequence, GROUP)
    # The end only rises, except after the history.
    history_end = _viewers(clamp(history - 1, j_first, j_last), sequence, GROUP)[1]
    end = tl.maximum(history_end, _viewers(j_last, sequence, GROUP)[1])
    end = tl.where(tail < length, length, tl.minimum(end, length))
    begin = tl.where(context > 0, 0, j_first)
    clear_end = tl.where(j_last < history, tl.minimum(first_end, length), 0)

    # Queries are numbered from the first one given, which in delta attention is not position 0.
    skip = length - queries
    return _walk(
        begin - skip, end - skip, j_last + 1 - skip, clear_end - skip, context - skip,
        j_first - skip, log_step,
    )


@triton.jit
def step_count(walk, PART: tl.constexpr):
    return walk[2] if PART == CLEAR else walk[5] if PART == MASKED else walk[2] + walk[5]


@triton.jit
def paged_steps(walk, cached, PART: tl.constexpr, STEP: tl.constexpr):
    """Where a part begins and ends, if the first `cached` keys lie in pages.

    A clear tile that holds keys of both kinds is the MASKED part's step -1.
    """
    before = clamp(cached // STEP - walk[1], 0, walk[2])
    after = clamp((cached + (STEP - 1)) // STEP - walk[1], 0, walk[2])
    begin = after if PART == CLEAR else before - after if PART == MASKED else 0 * before
    return begin, before if PART == IN_PAGES else step_count(walk, PART)


@triton.jit
def tile_of_step(walk, step, PART: tl.constexpr, GAP_FIRST: tl.constexpr):
    """The tile, and whether it needs the mask."""
    first, clear, clear_count, gap, gap_count, _ = walk
    tile = first + step
    if PART <= CLEAR:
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

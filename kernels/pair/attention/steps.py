"""What the forward and the backward share. Scores are in base 2.

Heads are narrow, so reading the bias would cost more than the arithmetic. A program therefore takes
a GROUP of rows through the same tiles of it.
"""

from opsreg._triton import tl, triton
from opsreg.kernels.pair.attention.prepare import key_bias_of, row_extent
from opsreg.kernels.pair.attention.views import load_tokens

SIZES = ["q", "k", "v", "grad", "rows", "queries", "keys"]
"""The arguments that change with N, and must not make Triton build the kernel again."""


@triton.jit
def own_work(rows, tokens, HEADS: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr):
    """The program's places, its matrix of the bias, and its first token.

    A group that passes the last row takes that row again.
    """
    program, tiles, groups = tl.program_id(0), tl.cdiv(tokens, BLOCK), tl.cdiv(rows, GROUP)
    matrix, group = tl.cast(program // tiles // groups, tl.int64), program // tiles % groups
    places = ()
    for member in tl.static_range(GROUP):
        row = tl.cast(tl.minimum(group * GROUP + member, rows - 1), tl.int64)
        places += ((matrix // HEADS, row, matrix % HEADS),)
    return places, matrix, tl.cast(program % tiles, tl.int32) * BLOCK


@triton.jit
def key_walk(extents, places, rows, keys, BLOCK: tl.constexpr):
    """Where the tiles of keys start, where they start to need the key bias, and where they stop."""
    plain = tl.cdiv(tl.cast(keys, tl.int32), BLOCK) * BLOCK
    stop = plain
    if extents is not None:
        stop = tl.zeros((), tl.int32)
        for member in tl.static_range(len(places)):
            row = places[member][0] * rows + places[member][1]
            own_plain, own_stop, _ = row_extent(extents, row)
            plain, stop = tl.minimum(plain, own_plain // BLOCK * BLOCK), tl.maximum(stop, own_stop)
    return tl.zeros((), tl.int32), plain, stop


@triton.jit
def statistic_at(place, rows, queries, query, HEADS: tl.constexpr):
    """Offsets into [batch, rows, heads, queries], with the queries padded to a multiple of 16."""
    return ((place[0] * rows + place[1]) * HEADS + place[2]) * (tl.cdiv(queries, 16) * 16) + query


@triton.jit
def load_keys(
    k, v, key_bias, extents, place, rows, key, keys, MASKED: tl.constexpr, WIDTH: tl.constexpr
):
    """A tile of keys and one of values, with hidden ones zero, and what `with_key_bias` needs."""
    added, blank = 0.0, False
    k_mask, v_mask = key < keys, key < keys
    if MASKED:
        row = place[0] * rows + place[1]
        added, blank = key_bias_of(key_bias, row, key, keys), row_extent(extents, row)[2]
        v_mask = added != -float("inf")
        k_mask = v_mask & ~blank
    k, v = load_tokens(k, place, key, k_mask, WIDTH), load_tokens(v, place, key, v_mask, WIDTH)
    return k, v, added, blank


@triton.jit
def with_key_bias(scores, added, blank):
    return tl.where(blank | (added == -float("inf")), added, scores + added)

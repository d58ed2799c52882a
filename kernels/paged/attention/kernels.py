"""One kernel serves prefill, decode and MLA.

A tile's rows are the heads that share a key head, query after query, so that decode reads the
cache once. Pages are looked up a tile ahead, which beats leaving that to the pipeliner.
"""

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import block_range, clamp
from opsreg.kernels.fp8 import in_half_range
from opsreg.kernels.paged.attention.scores import key_products, score_factor, scored, sink_of
from opsreg.kernels.paged.attention.tiles import find_tile, keys_seen
from opsreg.kernels.paged.pages import (
    head_of,
    list_pages,
    load_rows,
    locate,
    scale_of,
    tile_source,
    whole_tile,
)
from opsreg.kernels.pieces import load_pieces
from opsreg.kernels.products import multiply_deep
from opsreg.kernels.softmax import finish_row, start_softmax, weigh_keys
from opsreg.kernels.splitting import FEWEST_KEYS, share_of
from opsreg.launching import grouped

_FEWEST_KEYS = tl.constexpr(FEWEST_KEYS)


@triton.jit
def _nth_outside(n, inner, gap):
    """Counts tiles, but for the `gap` of them from `inner` on."""
    return tl.where(n < inner, n, n + gap)


@triton.jit
def _add_keys(state, scores, factor, v, TF32: tl.constexpr):
    """`softmax.add_keys`, for sums as long as a context."""
    row_max, weights, rescale = weigh_keys(state[0], scores, factor)
    acc = multiply_deep(weights.to(v.dtype), v, state[2] * rescale[:, None], TF32)
    return row_max, state[1] * rescale + tl.sum(weights, 1), acc


@triton.jit
def _load_queries(q, token, head, real, SPLIT: tl.constexpr):
    at = (token * q.token_stride + head * q.head_stride)[:, None]
    return load_pieces(q.start, at, real[:, None], q.WIDTH, SPLIT)


@triton.jit
def _products(q, k, factor, TF32: tl.constexpr):
    products = key_products(q, [x.to(q[0].dtype) for x in k], TF32)
    return products if factor is None else products * factor


@grouped
@triton.jit(do_not_specialize=["batch", "page_table", "splits", "window"])
def attention_kernel(
    q, q_rope, k_cache, v_cache, ropes, scales, batch, page_table, window, scoring, out, splits,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, HOLES: tl.constexpr,
    SPLIT: tl.constexpr, TF32: tl.constexpr, PEEL: tl.constexpr, TMA: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_V: tl.constexpr,
):
    """Without `v_cache`, the keys are the values. `ropes` holds further columns of the keys.
    `scales` has those of the keys and of the values.

    With PEEL the tiles that need no mask have a loop of their own. Only they can use TMA, which
    would load whatever unused slots hold. With HOLES the keys of a missing page are hidden.
    """
    WIDTH: tl.constexpr = q.WIDTH
    VALUE_WIDTH: tl.constexpr = WIDTH if v_cache is None else v_cache.WIDTH
    PAGE: tl.constexpr = k_cache.PAGE
    programs, pages = tl.cast(splits.programs, tl.int32), tl.cast(page_table.pages, tl.int32)
    left, right = tl.cast(window[0], tl.int32), tl.cast(window[1], tl.int32)
    key_head, program = tl.program_id(0) % KEY_HEADS, tl.program_id(0) // KEY_HEADS
    split = program % programs
    first_place, sequence, q_start, queries, length = find_tile(
        batch, program // programs, GROUP, BLOCK_M
    )
    if first_place < 0:
        return
    table = page_table.start + sequence * page_table.columns

    place = block_range(first_place, BLOCK_M)
    query, head = (place // GROUP).to(tl.int32), key_head * GROUP + place % GROUP
    token, real = q_start + query, query < queries
    q_tile = _load_queries(q, token, head, real, SPLIT)
    if q_rope is not None:
        q_tile += _load_queries(q_rope, token, head, real, False)
    unit = None
    if k_cache.start.dtype.element_ty.is_fp8() and q_tile[0].dtype == tl.bfloat16:
        q_tile, unit = in_half_range(q_tile)
        unit = unit[:, None]
    if scales[0][0] is not None:
        unit = scale_of(scales[0], key_head) * (1.0 if unit is None else unit)
    keys = head_of(k_cache, key_head)
    if v_cache is not None:
        values = head_of(v_cache, key_head)

    # Tiles of keys run from `begin` to `end`. Those from `inner` to `outer` need no mask.
    position = tl.minimum(query, queries - 1) + (length - queries)
    earliest, latest = tl.min(position), tl.max(position)
    low, high = keys_seen(earliest, latest, length, window)
    begin, end = low // BLOCK_N, tl.cdiv(high, BLOCK_N)
    begin, end = share_of(begin, end, split, programs, _FEWEST_KEYS // BLOCK_N)
    inner = clamp(tl.cdiv(tl.maximum(latest - left, 0), BLOCK_N), begin, end)
    outer = clamp(clamp(earliest + right + 1, 0, length) // BLOCK_N, inner, end)

    state = start_softmax(BLOCK_M, BLOCK_V)
    factor, across = score_factor(scoring), tl.arange(0, BLOCK_N)[None, :]

    # Pages are looked up a tile ahead, so that the pipeliner need not wait for them.
    if PEEL:
        key_tiles = tile_source(keys, k_cache, pages, TMA, BLOCK_N)
        value_tiles = tile_source(values, v_cache, pages, TMA, BLOCK_N)
        ahead = list_pages(table, inner * BLOCK_N, high, PAGE, BLOCK_N)
        for n in range(inner, outer):
            at_hand, ahead = ahead, list_pages(table, (n + 1) * BLOCK_N, high, PAGE, BLOCK_N)
            tile = at_hand, n * BLOCK_N, pages
            k = whole_tile(key_tiles, k_cache, tile, SPLIT, TMA, BLOCK_N)
            v = whole_tile(value_tiles, v_cache, tile, False, TMA, BLOCK_N)[0]
            behind = (position - n * BLOCK_N)[:, None] - across
            scores = scored(_products(q_tile, k, unit, TF32), scoring, head, behind)
            state = _add_keys(state, scores, factor, v.to(q_tile[0].dtype), TF32)

    gap = outer - inner if PEEL else 0
    upcoming = list_pages(table, _nth_outside(begin, inner, gap) * BLOCK_N, high, PAGE, BLOCK_N)
    for n in range(begin, end - gap):
        first, listed = _nth_outside(n, inner, gap) * BLOCK_N, upcoming
        upcoming = list_pages(table, _nth_outside(n + 1, inner, gap) * BLOCK_N, high, PAGE, BLOCK_N)
        page, row, found = locate(listed, first, pages, PAGE, BLOCK_N)
        down = tl.arange(0, BLOCK_N)[:, None]
        found &= (down >= low - first) & (down < high - first)
        k = load_rows(keys, k_cache, page, row, found, SPLIT)
        if ropes is not None:
            k += load_rows(ropes.start, ropes, page, row, found, False)
        if v_cache is None:
            v = k[0]
        else:
            v = load_rows(values, v_cache, page, row, found, False)[0]
        behind = (position - first)[:, None] - across
        scores = scored(_products(q_tile, k, unit, TF32), scoring, head, behind)
        if PEEL or (n < inner) | (n >= outer):
            seen = across < (tl.minimum(position + right + 1, length) - first)[:, None]
            seen &= across >= (tl.maximum(position - left, 0) - first)[:, None]
            scores = tl.where(seen, scores, -float("inf"))
        if HOLES:
            scores = tl.where(tl.trans(found), scores, -float("inf"))
        state = _add_keys(state, scores, factor, v.to(q_tile[0].dtype), TF32)

    share, log_sum = finish_row(state[0], state[1], sink_of(scoring, head, split == 0))
    result = state[2] * (share * scale_of(scales[1], key_head))[:, None]
    at, column = token * (KEY_HEADS * GROUP) + head, tl.arange(0, BLOCK_V)[None, :]
    inside = real[:, None] & (column < VALUE_WIDTH)
    if programs == 1:
        tl.store(out + at[:, None] * VALUE_WIDTH + column, result, inside)
    else:
        at = at * programs + split
        tl.store(splits.log_sums + at, log_sum, real)
        inside &= (log_sum != -float("inf"))[:, None]
        tl.store(splits.parts + at[:, None] * VALUE_WIDTH + column, result, inside)

"""One kernel serves prefill, decode and MLA. Another joins the parts where keys were split.

A tile's rows are the heads that share a key head, query after query. The strides of each cache's
pages and rows are constants.
"""

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import block_range, clamp, multiple
from opsreg.kernels.paged.attention.pages import list_pages, locate, whole_tile
from opsreg.kernels.paged.attention.scores import key_products, score_factor, scored
from opsreg.kernels.pieces import load_pieces
from opsreg.kernels.products import multiply_deep
from opsreg.kernels.softmax import finish_softmax, start_softmax, weigh_keys
from opsreg.kernels.tiling import tile_at

SHORTEST_SPLIT, MOST_SPLITS = 256, 128
_SHORTEST_SPLIT, _MOST_SPLITS = tl.constexpr(SHORTEST_SPLIT), tl.constexpr(MOST_SPLITS)


@triton.jit
def _nth_outside(n, inner, gap):
    """Counts tiles, but for the `gap` of them from `inner` on."""
    return tl.where(n < inner, n, n + gap)


@triton.jit
def _add_keys(state, scores, factor, v, TF32: tl.constexpr):
    """`softmax.add_keys`, for sums as long as a context."""
    top, weights, fade = weigh_keys(state[0], scores, factor)
    acc = multiply_deep(weights.to(v.dtype), v, state[2] * fade[:, None], TF32)
    return top, state[1] * fade + tl.sum(weights, 1), acc


@triton.jit(do_not_specialize=["batch", "columns", "pages", "splits", "left", "right"])
def attention_kernel(
    q, q_token, q_head, q_rope, rope_token, rope_head, keys, keys_head, values, values_head, ropes,
    plan, lengths, table, slopes, out, parts, log_sums,
    batch, columns, pages, splits, left, right, scale, softcap,
    KEY_PAGES: tl.constexpr, KEY_ROWS: tl.constexpr, VALUE_PAGES: tl.constexpr,
    VALUE_ROWS: tl.constexpr, ROPE_PAGES: tl.constexpr, ROPE_ROWS: tl.constexpr,
    PAGE: tl.constexpr, KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr, ROPE_WIDTH: tl.constexpr, UNIT: tl.constexpr, CAPPED: tl.constexpr,
    POSITIVE: tl.constexpr, SPLIT: tl.constexpr, TF32: tl.constexpr, PEEL: tl.constexpr,
    TMA: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_V: tl.constexpr,
):
    """Without `values`, the keys are the values. `ropes` holds further columns of the keys.

    With PEEL the tiles that need no mask have a loop of their own. Only they can use TMA, which
    would load whatever unused slots hold.
    """
    splits, pages = tl.cast(splits, tl.int32), tl.cast(pages, tl.int32)
    left, right = tl.cast(left, tl.int32), tl.cast(right, tl.int32)
    scale, softcap = scale, tl.cast(softcap, tl.float32)
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # Later queries have more keys.
    key_head, split = program % KEY_HEADS, program // KEY_HEADS % splits
    group, start, stop, nth = tile_at(plan, program // KEY_HEADS // splits)
    if start == stop:
        return
    sequence, queries = (group - 1).to(tl.int64), stop - start
    length = tl.load(lengths + sequence, (sequence >= 0) & (sequence < batch), other=0)
    length = clamp(length, 0, tl.cast(columns, tl.int64) * PAGE).to(tl.int32)
    table += sequence * columns

    place = block_range(nth.to(tl.int64) * BLOCK_M, BLOCK_M)
    query, head = (place // GROUP).to(tl.int32), key_head * GROUP + place % GROUP
    token, real = (start + query).to(tl.int64), query < queries
    held = load_pieces(q, (token * q_token + head * q_head)[:, None], real[:, None], WIDTH, SPLIT)
    if q_rope is not None:
        at = (token * rope_token + head * rope_head)[:, None]
        held += load_pieces(q_rope, at, real[:, None], ROPE_WIDTH, False)
    keys += key_head * multiple(keys_head, UNIT)
    if values is not None:
        values += key_head * multiple(values_head, UNIT)

    # Tiles of keys run from `begin` to `end`. Those from `inner` to `outer` need no mask.
    position = tl.minimum(query, queries - 1) + (length - queries)
    earliest, latest = tl.min(position), tl.max(position)
    low, high = tl.maximum(earliest - left, 0), clamp(latest + right + 1, 0, length)
    share = tl.cdiv(tl.cdiv(high, BLOCK_N) - low // BLOCK_N, splits)
    share = tl.maximum(share, _SHORTEST_SPLIT // BLOCK_N)
    begin = low // BLOCK_N + split * share
    end = clamp(tl.cdiv(high, BLOCK_N), begin, begin + share)
    inner = clamp(tl.cdiv(tl.maximum(latest - left, 0), BLOCK_N), begin, end)
    outer = clamp(clamp(earliest + right + 1, 0, length) // BLOCK_N, inner, end)

    state = start_softmax(BLOCK_M, BLOCK_V)
    if TMA:
        key_tiles = tl.make_tensor_descriptor(
            keys, [pages, PAGE, WIDTH], [KEY_PAGES, KEY_ROWS, 1], [1, BLOCK_N, WIDTH]
        )
        value_tiles = tl.make_tensor_descriptor(
            values, [pages, PAGE, WIDTH], [VALUE_PAGES, VALUE_ROWS, 1], [1, BLOCK_N, WIDTH]
        )
    else:
        key_tiles, value_tiles = keys, values
    factor = score_factor(scale, softcap, slopes, CAPPED, POSITIVE)

    # Pages are looked up a tile ahead, so that the pipeliner need not wait for them.
    if PEEL:
        ahead = list_pages(table, inner * BLOCK_N, high, PAGE, BLOCK_N)
        for n in range(inner, outer):
            at_hand, ahead = ahead, list_pages(table, (n + 1) * BLOCK_N, high, PAGE, BLOCK_N)
            k = whole_tile(
                key_tiles, at_hand, n * BLOCK_N, pages,
                PAGE, KEY_PAGES, KEY_ROWS, WIDTH, SPLIT, TMA, BLOCK_N,
            )
            v = whole_tile(
                value_tiles, at_hand, n * BLOCK_N, pages,
                PAGE, VALUE_PAGES, VALUE_ROWS, VALUE_WIDTH, False, TMA, BLOCK_N,
            )[0]
            products, behind = key_products(held, k, TF32), position - n * BLOCK_N
            scores = scored(products, scale, softcap, slopes, head, behind, CAPPED, POSITIVE)
            state = _add_keys(state, scores, factor, v, TF32)

    gap = outer - inner if PEEL else 0
    upcoming = list_pages(table, _nth_outside(begin, inner, gap) * BLOCK_N, high, PAGE, BLOCK_N)
    for n in range(begin, end - gap):
        first, listed = _nth_outside(n, inner, gap) * BLOCK_N, upcoming
        upcoming = list_pages(table, _nth_outside(n + 1, inner, gap) * BLOCK_N, high, PAGE, BLOCK_N)
        page, row, found = locate(listed, first, pages, PAGE, BLOCK_N)
        down = tl.arange(0, BLOCK_N)[:, None]
        found &= (down >= low - first) & (down < high - first)
        k = load_pieces(keys, page * KEY_PAGES + row * KEY_ROWS, found, WIDTH, SPLIT)
        if ropes is not None:
            k += load_pieces(ropes, page * ROPE_PAGES + row * ROPE_ROWS, found, ROPE_WIDTH, False)
        if values is None:
            v = k[0]
        else:
            value_at = page * VALUE_PAGES + row * VALUE_ROWS
            v = load_pieces(values, value_at, found, VALUE_WIDTH, False)[0]
        across, products = tl.arange(0, BLOCK_N)[None, :], key_products(held, k, TF32)
        scores = scored(products, scale, softcap, slopes, head, position - first, CAPPED, POSITIVE)
        if PEEL or (n < inner) | (n >= outer):
            seen = across < (tl.minimum(position + right + 1, length) - first)[:, None]
            seen &= across >= (tl.maximum(position - left, 0) - first)[:, None]
            scores = tl.where(seen, scores, -float("inf"))
        state = _add_keys(state, scores, factor, v, TF32)

    result, log_sum = finish_softmax(state)
    at, column = token * (KEY_HEADS * GROUP) + head, tl.arange(0, BLOCK_V)[None, :]
    inside = real[:, None] & (column < VALUE_WIDTH)
    if splits == 1:
        tl.store(out + at[:, None] * VALUE_WIDTH + column, result, inside)
    else:
        at = at * splits + split
        tl.store(log_sums + at, log_sum, real)
        tl.store(parts + at[:, None] * VALUE_WIDTH + column, result, inside & (end > begin))


@triton.jit(do_not_specialize=["splits"])
def join_kernel(parts, log_sums, out, splits, WIDTH: tl.constexpr, BLOCK_V: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_V)
    every = tl.arange(0, _MOST_SPLITS)
    logs = tl.load(log_sums + row * splits + every, every < splits, other=-float("inf"))
    top = tl.maximum(tl.max(logs), -3e38)
    total, acc = tl.sum(tl.exp2(logs - top)), tl.zeros((BLOCK_V,), tl.float32)
    for first in range(0, splits, 8):
        split = first + tl.arange(0, 8)[:, None]
        log = tl.load(log_sums + row * splits + split, split < splits, other=-float("inf"))
        at = parts + (row * splits + split) * WIDTH + column[None, :]
        part = tl.load(at, (log != -float("inf")) & (column < WIDTH)[None, :], other=0.0)
        acc += tl.sum(part * tl.exp2(log - top), 0)
    tl.store(out + row * WIDTH + column, acc / tl.where(total == 0, 1.0, total), column < WIDTH)

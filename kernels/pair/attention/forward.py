"""The forward: one online softmax for each row of a program's group."""

from opsreg._triton import tl, triton
from opsreg.kernels.pair.attention.prepare import bias_tile, row_extent
from opsreg.kernels.pair.attention.steps import (
    SIZES,
    key_walk,
    load_keys,
    own_work,
    statistic_at,
    with_key_bias,
)
from opsreg.kernels.pair.attention.views import columns, dense, load_tokens, store_tokens, strided
from opsreg.kernels.products import multiply
from opsreg.kernels.softmax import LN_2, LOG2_E, add_keys, finish_row, start_softmax
from opsreg.launching import grouped


@grouped
@triton.jit(do_not_specialize=SIZES)
def forward_kernel(
    q, k, v, bias, key_bias, extents, out, log_sums, lifts, lse, greatest,
    rows, queries, keys, scale, BLANK: tl.constexpr,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, UNIT: tl.constexpr, HEADS_LAST: tl.constexpr,
    PASSES: tl.constexpr, GROUP: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):
    q_view, k_view, v_view = strided(q, UNIT), strided(k, UNIT), strided(v, UNIT)
    places, matrix, first = own_work(rows, queries, HEADS, GROUP, BLOCK_M)
    query, factor = first + tl.arange(0, BLOCK_M), scale * LOG2_E
    q_tiles, states = (), ()
    for r in tl.static_range(GROUP):
        q_tiles += (load_tokens(q_view, places[r], query, query < queries, WIDTH),)
        states += (start_softmax(BLOCK_M, columns(WIDTH)),)

    bounds = key_walk(extents, places, rows, keys, BLOCK_N)
    for masked in tl.static_range(1 if extents is None else 2):
        for start in range(bounds[masked], bounds[masked + 1], BLOCK_N):
            key = start + tl.arange(0, BLOCK_N)
            shared = bias_tile(bias, matrix, first, start, queries, keys, BLOCK_M, BLOCK_N)
            updated = ()
            for r in tl.static_range(GROUP):
                k_tile, v_tile, added, blank = load_keys(
                    k_view, v_view, key_bias, extents, places[r], rows, key, keys, masked, WIDTH
                )
                scores = multiply(q_tiles[r], tl.trans(k_tile), None, PASSES) * factor + shared
                if masked:
                    scores = with_key_bias(scores, added[None, :], blank)
                updated += (add_keys(states[r], scores, v_tile, PASSES),)
            states = updated

    out_view = dense(out, rows, queries, HEADS, WIDTH, HEADS_LAST)
    for r in tl.static_range(GROUP):
        share, log_sum = finish_row(states[r][0], states[r][1], -float("inf"))
        mean = states[r][2] * share[:, None]
        store_tokens(out_view, places[r], query, query < queries, mean, WIDTH)
        has_keys = log_sum != -float("inf")
        if log_sums is not None:  # +∞ makes the backward's weights zero.
            at = log_sums + statistic_at(places[r], rows, queries, query, HEADS)
            inside = query < tl.cdiv(queries, 16) * 16
            tl.store(at, tl.where(has_keys, log_sum, float("inf")), inside)
        if lse is not None:
            row = places[r][0] * rows + places[r][1]
            lift = tl.load(lifts + matrix * queries + query, query < queries, other=0.0)
            if extents is not None:
                lift = tl.where(row_extent(extents, row)[2], BLANK, lift)
            offset = (row * HEADS + places[r][2]) * queries + query
            tl.store(lse + offset, log_sum * LN_2 + lift, query < queries)
            row_max = tl.where(has_keys, states[r][0] * LN_2 + lift, -float("inf"))
            tl.store(greatest + offset, row_max, query < queries)

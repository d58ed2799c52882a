"""A kernel each for the gradients of q, of k and v, and of the bias. None needs atomics."""

from opsreg._triton import tl, triton
from opsreg.kernels.pair.attention.prepare import bias_tile, key_bias_of, row_extent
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
from opsreg.kernels.softmax import LOG2_E
from opsreg.launching import grouped


@triton.jit
def _sweep_keys(
    own_tiles, means, sums, k, v, bias, key_bias, extents, places, matrix, first,
    rows, queries, keys, factor,
    WIDTH: tl.constexpr, PASSES: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):
    """Sums each row's gradient of q, or without `means` what makes its mean."""
    bounds = key_walk(extents, places, rows, keys, BLOCK_N)
    for masked in tl.static_range(1 if extents is None else 2):
        for start in range(bounds[masked], bounds[masked + 1], BLOCK_N):
            key = start + tl.arange(0, BLOCK_N)
            shared = bias_tile(bias, matrix, first, start, queries, keys, BLOCK_M, BLOCK_N)
            updated = ()
            for r in tl.static_range(len(places)):
                q_tile, g_tile, log_sum = own_tiles[r]
                k_tile, v_tile, added, blank = load_keys(
                    k, v, key_bias, extents, places[r], rows, key, keys, masked, WIDTH
                )
                scores = multiply(q_tile, tl.trans(k_tile), None, PASSES) * factor + shared
                if masked:
                    scores = with_key_bias(scores, added[None, :], blank)
                grad_weights = multiply(g_tile, tl.trans(v_tile), None, PASSES)
                weights = tl.exp2(scores - log_sum[:, None])
                if means is None:
                    weighted = sums[r][0] + tl.sum(weights * grad_weights, 1)
                    updated += ((weighted, sums[r][1] + tl.sum(weights, 1)),)
                else:
                    grad_scores = weights * (grad_weights - means[r][:, None])
                    updated += (multiply(grad_scores.to(k_tile.dtype), k_tile, sums[r], PASSES),)
            sums = updated
    return sums


@grouped
@triton.jit(do_not_specialize=SIZES)
def grad_q_kernel(
    q, k, v, grad, bias, key_bias, extents, log_sums, means, out, grad_lse, grad_q,
    rows, queries, keys, scale,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, UNIT: tl.constexpr, HEADS_LAST: tl.constexpr,
    PASSES: tl.constexpr, GROUP: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):
    """It also writes `means`, each query's mean gradient of its weights, for the other two.

    That is out · grad. Without `out` it takes a sweep of its own, whose roundings then cancel where
    one key has most of the weight. Only in float32 does that show.
    """
    q_view, k_view, v_view = strided(q, UNIT), strided(k, UNIT), strided(v, UNIT)
    g_view = strided(grad, UNIT)
    places, matrix, first = own_work(rows, queries, HEADS, GROUP, BLOCK_M)
    query, factor = first + tl.arange(0, BLOCK_M), scale * LOG2_E
    own_tiles, moments, sums, own_means = (), (), (), ()
    for r in tl.static_range(GROUP):
        at = statistic_at(places[r], rows, queries, query, HEADS)
        own_tiles += ((
            load_tokens(q_view, places[r], query, query < queries, WIDTH),
            load_tokens(g_view, places[r], query, query < queries, WIDTH),
            tl.load(log_sums + at, query < queries, other=float("inf")),
        ),)
        moments += ((tl.zeros((BLOCK_M,), tl.float32), tl.zeros((BLOCK_M,), tl.float32)),)
        sums += (tl.zeros((BLOCK_M, columns(WIDTH)), tl.float32),)
    if out is None:
        moments = _sweep_keys(
            own_tiles, None, moments, k_view, v_view, bias, key_bias, extents, places, matrix,
            first, rows, queries, keys, factor, WIDTH, PASSES, BLOCK_M, BLOCK_N,
        )
    for r in tl.static_range(GROUP):
        if out is None:
            mean = tl.div_rn(moments[r][0], tl.where(moments[r][1] == 0, 1.0, moments[r][1]))
        else:
            out_view = dense(out, rows, queries, HEADS, WIDTH, HEADS_LAST)
            result = load_tokens(out_view, places[r], query, query < queries, WIDTH)
            mean = tl.sum(own_tiles[r][1].to(tl.float32) * result.to(tl.float32), 1)
        if grad_lse is not None:
            line = (places[r][0] * rows + places[r][1]) * HEADS + places[r][2]
            mean -= tl.load(grad_lse + line * queries + query, query < queries, other=0.0)
        at = statistic_at(places[r], rows, queries, query, HEADS)
        tl.store(means + at, mean, query < tl.cdiv(queries, 16) * 16)
        own_means += (mean,)

    sums = _sweep_keys(
        own_tiles, own_means, sums, k_view, v_view, bias, key_bias, extents, places, matrix, first,
        rows, queries, keys, factor, WIDTH, PASSES, BLOCK_M, BLOCK_N,
    )
    view = dense(grad_q, rows, queries, HEADS, WIDTH, HEADS_LAST)
    for r in tl.static_range(GROUP):
        acc = sums[r] * scale
        store_tokens(view, places[r], query, query < queries, acc, WIDTH)


@triton.jit
def _queries(
    q, grad, log_sums, means, place, rows, query, queries, HEADS: tl.constexpr, WIDTH: tl.constexpr
):
    at, inside = statistic_at(place, rows, queries, query, HEADS), query < tl.cdiv(queries, 16) * 16
    return (
        load_tokens(q, place, query, query < queries, WIDTH),
        load_tokens(grad, place, query, query < queries, WIDTH),
        tl.load(log_sums + at, inside, other=float("inf")),
        tl.load(means + at, inside, other=0.0),
    )


@grouped
@triton.jit(do_not_specialize=SIZES)
def grad_kv_kernel(
    q, k, v, grad, bias, key_bias, extents, log_sums, means, grad_k, grad_v,
    rows, queries, keys, scale,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, UNIT: tl.constexpr, HEADS_LAST: tl.constexpr,
    PASSES: tl.constexpr, GROUP: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):
    q_view, k_view, v_view = strided(q, UNIT), strided(k, UNIT), strided(v, UNIT)
    g_view = strided(grad, UNIT)
    MASKS: tl.constexpr = extents is not None
    places, matrix, first = own_work(rows, keys, HEADS, GROUP, BLOCK_N)
    key, factor = first + tl.arange(0, BLOCK_N), scale * LOG2_E
    own_tiles, sums = (), ()
    for r in tl.static_range(GROUP):
        own = load_keys(k_view, v_view, key_bias, extents, places[r], rows, key, keys, MASKS, WIDTH)
        own_tiles += (own,)
        zeros = tl.zeros((BLOCK_N, columns(WIDTH)), tl.float32)
        sums += ((zeros, zeros),)

    bounds = key_walk(extents, places, rows, keys, BLOCK_N)
    for masked in tl.static_range(1 if extents is None else 2):
        chosen = (bounds[masked] <= first) & (first < bounds[masked + 1])
        for start in range(0, tl.where(chosen, tl.cast(queries, tl.int32), 0), BLOCK_M):
            query = start + tl.arange(0, BLOCK_M)
            tile = bias_tile(bias, matrix, start, first, queries, keys, BLOCK_M, BLOCK_N)
            shared = tl.trans(tile)
            updated = ()
            for r in tl.static_range(GROUP):
                q_tile, g_tile, log_sum, mean = _queries(
                    q_view, g_view, log_sums, means, places[r], rows, query, queries, HEADS, WIDTH
                )
                scores = multiply(own_tiles[r][0], tl.trans(q_tile), None, PASSES) * factor + shared
                if masked:
                    scores = with_key_bias(scores, own_tiles[r][2][:, None], own_tiles[r][3])
                grad_weights = multiply(own_tiles[r][1], tl.trans(g_tile), None, PASSES)
                weights = tl.exp2(scores - log_sum[None, :])
                grad_scores = weights * (grad_weights - mean[None, :])
                v_sum = multiply(weights.to(g_tile.dtype), g_tile, sums[r][1], PASSES)
                k_sum = multiply(grad_scores.to(q_tile.dtype), q_tile, sums[r][0], PASSES)
                updated += ((k_sum, v_sum),)
            sums = updated

    grad_k_view = dense(grad_k, rows, keys, HEADS, WIDTH, HEADS_LAST)
    grad_v_view = dense(grad_v, rows, keys, HEADS, WIDTH, HEADS_LAST)
    for r in tl.static_range(GROUP):
        acc = tl.where(own_tiles[r][3], 0.0, sums[r][0] * scale)
        store_tokens(grad_k_view, places[r], key, key < keys, acc, WIDTH)
        store_tokens(grad_v_view, places[r], key, key < keys, sums[r][1], WIDTH)


@grouped
@triton.jit(do_not_specialize=SIZES)
def grad_bias_kernel(
    q, k, v, grad, bias, key_bias, extents, log_sums, means, partial_sums,
    rows, queries, keys, scale,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, UNIT: tl.constexpr,
    PASSES: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):
    """A program holds one tile of the bias. Those along the grid's second axis share the rows."""
    q_view, k_view, v_view = strided(q, UNIT), strided(k, UNIT), strided(v, UNIT)
    g_view = strided(grad, UNIT)
    program, down, across = tl.program_id(0), tl.cdiv(queries, BLOCK_M), tl.cdiv(keys, BLOCK_N)
    first_key = tl.cast(program % across, tl.int32) * BLOCK_N
    first_query = tl.cast(program // across % down, tl.int32) * BLOCK_M
    matrix = tl.cast(program // across // down, tl.int64)
    query, key = first_query + tl.arange(0, BLOCK_M), first_key + tl.arange(0, BLOCK_N)
    factor = scale * LOG2_E
    shared = bias_tile(bias, matrix, first_query, first_key, queries, keys, BLOCK_M, BLOCK_N)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for row in range(tl.program_id(1), rows, tl.num_programs(1)):
        place = matrix // HEADS, tl.cast(row, tl.int64), matrix % HEADS
        q_tile, g_tile, log_sum, mean = _queries(
            q_view, g_view, log_sums, means, place, rows, query, queries, HEADS, WIDTH
        )
        k_tile = load_tokens(k_view, place, key, key < keys, WIDTH)
        v_tile = load_tokens(v_view, place, key, key < keys, WIDTH)
        scores = multiply(q_tile, tl.trans(k_tile), None, PASSES) * factor + shared
        grad_weights = multiply(g_tile, tl.trans(v_tile), None, PASSES)
        if extents is not None:
            added = key_bias_of(key_bias, place[0] * rows + row, key, keys)[None, :]
            scores += added
        more = acc + tl.exp2(scores - log_sum[:, None]) * (grad_weights - mean[:, None])
        if extents is not None:
            unread = (added == -float("inf")) | row_extent(extents, place[0] * rows + row)[2]
            more = tl.where(unread, acc, more)
        acc = more
    part = tl.program_id(1) * (tl.num_programs(0) // across // down) + matrix
    at = (part * queries + query[:, None]) * keys + key[None, :]
    tl.store(partial_sums + at, acc, (query[:, None] < queries) & (key[None, :] < keys))

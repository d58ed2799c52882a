"""A kernel each for the gradients of q, of k and v, and of the bias. None needs atomics."""

from opsreg._triton import tl, triton
from opsreg.kernels.pair.attention.prepare import bias_tile, key_bias_of, row_plan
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

_SIZES = [*SIZES, "g_batch", "g_row", "g_head", "g_token"]


@triton.jit
def _sweep_keys(
    held, means, sums, k, v, bias, key_bias, plans, places, matrix, first,
    rows, queries, keys, factor,
    WIDTH: tl.constexpr, PASSES: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
):
    """Sums each row's gradient of q, or without `means` what makes its mean."""
    bounds = key_walk(plans, places, rows, keys, BLOCK_K)
    for masked in tl.static_range(1 if plans is None else 2):
        for start in range(bounds[masked], bounds[masked + 1], BLOCK_K):
            key = start + tl.arange(0, BLOCK_K)
            shared = bias_tile(bias, matrix, first, start, queries, keys, BLOCK_Q, BLOCK_K)
            updated = ()
            for r in tl.static_range(len(places)):
                q_tile, g_tile, log_sum = held[r]
                k_tile, v_tile, added, blank = load_keys(
                    k, v, key_bias, plans, places[r], rows, key, keys, masked, WIDTH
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


@triton.jit(do_not_specialize=_SIZES)
def grad_q_kernel(
    q, q_batch, q_row, q_head, q_token, k, k_batch, k_row, k_head, k_token,
    v, v_batch, v_row, v_head, v_token, grad, g_batch, g_row, g_head, g_token,
    bias, key_bias, plans, log_sums, means, out, grad_lse, grad_q, rows, queries, keys, scale,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, UNIT: tl.constexpr, HEADS_LAST: tl.constexpr,
    PASSES: tl.constexpr, GROUP: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
):
    """It also writes `means`, each query's mean gradient of its weights, for the other two.

    That is out · grad. Without `out` it takes a sweep of its own, whose roundings then cancel where
    one key has most of the weight. Only in float32 does that show.
    """
    q_view = strided(q, q_batch, q_row, q_head, q_token, UNIT)
    k_view = strided(k, k_batch, k_row, k_head, k_token, UNIT)
    v_view = strided(v, v_batch, v_row, v_head, v_token, UNIT)
    g_view = strided(grad, g_batch, g_row, g_head, g_token, UNIT)
    places, matrix, first = own_work(rows, queries, HEADS, GROUP, BLOCK_Q)
    query, factor = first + tl.arange(0, BLOCK_Q), scale * LOG2_E
    held, moments, sums, own_means = (), (), (), ()
    for r in tl.static_range(GROUP):
        at = statistic_at(places[r], rows, queries, query, HEADS)
        held += ((
            load_tokens(q_view, places[r], query, query < queries, WIDTH),
            load_tokens(g_view, places[r], query, query < queries, WIDTH),
            tl.load(log_sums + at, query < queries, other=float("inf")),
        ),)
        moments += ((tl.zeros((BLOCK_Q,), tl.float32), tl.zeros((BLOCK_Q,), tl.float32)),)
        sums += (tl.zeros((BLOCK_Q, columns(WIDTH)), tl.float32),)
    if out is None:
        moments = _sweep_keys(
            held, None, moments, k_view, v_view, bias, key_bias, plans, places, matrix, first,
            rows, queries, keys, factor, WIDTH, PASSES, BLOCK_Q, BLOCK_K,
        )
    for r in tl.static_range(GROUP):
        if out is None:
            mean = tl.div_rn(moments[r][0], tl.where(moments[r][1] == 0, 1.0, moments[r][1]))
        else:
            out_view = dense(out, rows, queries, HEADS, WIDTH, HEADS_LAST)
            result = load_tokens(out_view, places[r], query, query < queries, WIDTH)
            mean = tl.sum(held[r][1].to(tl.float32) * result.to(tl.float32), 1)
        if grad_lse is not None:
            line = (places[r][0] * rows + places[r][1]) * HEADS + places[r][2]
            mean -= tl.load(grad_lse + line * queries + query, query < queries, other=0.0)
        at = statistic_at(places[r], rows, queries, query, HEADS)
        tl.store(means + at, mean, query < tl.cdiv(queries, 16) * 16)
        own_means += (mean,)

    sums = _sweep_keys(
        held, own_means, sums, k_view, v_view, bias, key_bias, plans, places, matrix, first,
        rows, queries, keys, factor, WIDTH, PASSES, BLOCK_Q, BLOCK_K,
    )
    view = dense(grad_q, rows, queries, HEADS, WIDTH, HEADS_LAST)
    for r in tl.static_range(GROUP):
        total = sums[r] * scale
        store_tokens(view, places[r], query, query < queries, total, WIDTH)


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


@triton.jit(do_not_specialize=_SIZES)
def grad_kv_kernel(
    q, q_batch, q_row, q_head, q_token, k, k_batch, k_row, k_head, k_token,
    v, v_batch, v_row, v_head, v_token, grad, g_batch, g_row, g_head, g_token,
    bias, key_bias, plans, log_sums, means, grad_k, grad_v, rows, queries, keys, scale,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, UNIT: tl.constexpr, HEADS_LAST: tl.constexpr,
    PASSES: tl.constexpr, GROUP: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
):
    q_view = strided(q, q_batch, q_row, q_head, q_token, UNIT)
    k_view = strided(k, k_batch, k_row, k_head, k_token, UNIT)
    v_view = strided(v, v_batch, v_row, v_head, v_token, UNIT)
    g_view = strided(grad, g_batch, g_row, g_head, g_token, UNIT)
    MASKS: tl.constexpr = plans is not None
    places, matrix, first = own_work(rows, keys, HEADS, GROUP, BLOCK_K)
    key, factor = first + tl.arange(0, BLOCK_K), scale * LOG2_E
    held, sums = (), ()
    for r in tl.static_range(GROUP):
        own = load_keys(k_view, v_view, key_bias, plans, places[r], rows, key, keys, MASKS, WIDTH)
        held += (own,)
        zeros = tl.zeros((BLOCK_K, columns(WIDTH)), tl.float32)
        sums += ((zeros, zeros),)

    bounds = key_walk(plans, places, rows, keys, BLOCK_K)
    for masked in tl.static_range(1 if plans is None else 2):
        chosen = (bounds[masked] <= first) & (first < bounds[masked + 1])
        for start in range(0, tl.where(chosen, tl.cast(queries, tl.int32), 0), BLOCK_Q):
            query = start + tl.arange(0, BLOCK_Q)
            tile = bias_tile(bias, matrix, start, first, queries, keys, BLOCK_Q, BLOCK_K)
            shared = tl.trans(tile)
            updated = ()
            for r in tl.static_range(GROUP):
                q_tile, g_tile, log_sum, mean = _queries(
                    q_view, g_view, log_sums, means, places[r], rows, query, queries, HEADS, WIDTH
                )
                scores = multiply(held[r][0], tl.trans(q_tile), None, PASSES) * factor + shared
                if masked:
                    scores = with_key_bias(scores, held[r][2][:, None], held[r][3])
                grad_weights = multiply(held[r][1], tl.trans(g_tile), None, PASSES)
                weights = tl.exp2(scores - log_sum[None, :])
                grad_scores = weights * (grad_weights - mean[None, :])
                v_sum = multiply(weights.to(g_tile.dtype), g_tile, sums[r][1], PASSES)
                k_sum = multiply(grad_scores.to(q_tile.dtype), q_tile, sums[r][0], PASSES)
                updated += ((k_sum, v_sum),)
            sums = updated

    grad_k_view = dense(grad_k, rows, keys, HEADS, WIDTH, HEADS_LAST)
    grad_v_view = dense(grad_v, rows, keys, HEADS, WIDTH, HEADS_LAST)
    for r in tl.static_range(GROUP):
        total = tl.where(held[r][3], 0.0, sums[r][0] * scale)
        store_tokens(grad_k_view, places[r], key, key < keys, total, WIDTH)
        store_tokens(grad_v_view, places[r], key, key < keys, sums[r][1], WIDTH)


@triton.jit(do_not_specialize=_SIZES)
def grad_bias_kernel(
    q, q_batch, q_row, q_head, q_token, k, k_batch, k_row, k_head, k_token,
    v, v_batch, v_row, v_head, v_token, grad, g_batch, g_row, g_head, g_token,
    bias, key_bias, plans, log_sums, means, partial_sums, rows, queries, keys, scale,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, UNIT: tl.constexpr,
    PASSES: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
):
    """A program holds one tile of the bias. Those along the grid's second axis share the rows."""
    q_view = strided(q, q_batch, q_row, q_head, q_token, UNIT)
    k_view = strided(k, k_batch, k_row, k_head, k_token, UNIT)
    v_view = strided(v, v_batch, v_row, v_head, v_token, UNIT)
    g_view = strided(grad, g_batch, g_row, g_head, g_token, UNIT)
    program, down, across = tl.program_id(0), tl.cdiv(queries, BLOCK_Q), tl.cdiv(keys, BLOCK_K)
    first_key = tl.cast(program % across, tl.int32) * BLOCK_K
    first_query = tl.cast(program // across % down, tl.int32) * BLOCK_Q
    matrix = tl.cast(program // across // down, tl.int64)
    query, key = first_query + tl.arange(0, BLOCK_Q), first_key + tl.arange(0, BLOCK_K)
    factor = scale * LOG2_E
    shared = bias_tile(bias, matrix, first_query, first_key, queries, keys, BLOCK_Q, BLOCK_K)
    total = tl.zeros((BLOCK_Q, BLOCK_K), tl.float32)
    for row in range(tl.program_id(1), rows, tl.num_programs(1)):
        place = matrix // HEADS, tl.cast(row, tl.int64), matrix % HEADS
        q_tile, g_tile, log_sum, mean = _queries(
            q_view, g_view, log_sums, means, place, rows, query, queries, HEADS, WIDTH
        )
        k_tile = load_tokens(k_view, place, key, key < keys, WIDTH)
        v_tile = load_tokens(v_view, place, key, key < keys, WIDTH)
        scores = multiply(q_tile, tl.trans(k_tile), None, PASSES) * factor + shared
        grad_weights = multiply(g_tile, tl.trans(v_tile), None, PASSES)
        if plans is not None:
            added = key_bias_of(key_bias, place[0] * rows + row, key, keys)[None, :]
            scores += added
        more = total + tl.exp2(scores - log_sum[:, None]) * (grad_weights - mean[:, None])
        if plans is not None:
            unread = (added == -float("inf")) | row_plan(plans, place[0] * rows + row)[2]
            more = tl.where(unread, total, more)
        total = more
    part = tl.program_id(1) * (tl.num_programs(0) // across // down) + matrix
    at = (part * queries + query[:, None]) * keys + key[None, :]
    tl.store(partial_sums + at, total, (query[:, None] < queries) & (key[None, :] < keys))

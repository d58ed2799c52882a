"""The forward, dq, and dk/dv kernels. Each program owns one tile of one head.

Separate backward kernels need no atomics and no float32 buffer. Scores are kept halved, as
`silu_of_half` takes them, and the divisor is applied once at the end.

The tile that a program holds stays in shared memory. In registers it is no faster, and Triton
3.6's ptxas then overwrites it in the loop for some widths, with no error.
"""

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import half_silu_gradient, silu_of_half
from opsreg.kernels.hstu.attention.bias import (
    add_by_bucket,
    diagonals,
    load_times,
    position_index,
    sum_diagonals,
    time_bucket,
)
from opsreg.kernels.hstu.attention.mask import (
    CLEAR,
    IN_PAGES,
    MASKED,
    WHOLE,
    is_seen,
    paged_steps,
    sees,
    step_count,
    tile_of_step,
)
from opsreg.kernels.hstu.attention.plan import read_sequence, read_tile
from opsreg.kernels.paged.pages import load_cached, load_cached_or_new, slots_of, slots_of_tile
from opsreg.kernels.pieces import add_product, load_pieces, row_products, zero_pieces

_HIDDEN = tl.constexpr(-1024.0)
"""A half score at which SiLU and its derivative are exactly 0, by either formula."""


@triton.jit
def _load_tile(
    base, stride, first, count, PART: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
    SPLIT: tl.constexpr,
):
    """Rows past `count` read as zero, so nothing of the next sequence gets in."""
    row = tl.arange(0, ROWS)[:, None]
    mask = None if PART == CLEAR else row < count - first
    base += first.to(tl.int64) * stride
    return load_pieces(base, row.to(tl.int64) * stride, mask, WIDTH, SPLIT)


@triton.jit
def _store_tile(
    out, before_silu, row, own, head, tile, factor,
    ROW: tl.constexpr, AT: tl.constexpr, WIDTH: tl.constexpr,
):
    """`tile · factor`, into rows of ROW elements whose heads begin at column AT."""
    for n in tl.static_range(len(tile)):
        column = n * tile[0].shape[1] + tl.arange(0, tile[n].shape[1])[None, :]
        at = row[:, None] * ROW + (AT + head * WIDTH) + column
        mask, piece = own[:, None] & (column < WIDTH), tile[n] * factor
        if before_silu is not None:
            z = tl.load(before_silu + at, mask, other=0.0).to(tl.float32)
            piece *= silu_of_half(0.5 * z, False)[1]
        tl.store(out + at, piece, mask)


@triton.jit
def _half_scores(
    a, b, half_alpha, distance, gap, position_bias, time_bias, edges,
    POSITIONS: tl.constexpr, BUCKETS: tl.constexpr, TF32: tl.constexpr,
):
    """(alpha · a @ bᵀ + bias) / 2, and each score's time bucket."""
    h = row_products(a, b, TF32) * half_alpha
    bucket = 0
    if position_bias is not None:
        h += 0.5 * tl.load(position_bias + position_index(distance, POSITIONS)).to(tl.float32)
    if time_bias is not None:
        bucket = time_bucket(gap, edges, BUCKETS)
        h += 0.5 * tl.load(time_bias + bucket).to(tl.float32)
    return h, bucket


@triton.jit
def _row_scale(scale, scale_stride, q_start, index, queries):
    at = scale + (q_start + index) * scale_stride
    return tl.load(at, index < queries, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["divisor", "splits", "q_rows", "table_width", "pages"])
def attention_query_kernel(
    plan, q_ptr, k_ptr, v_ptr, scale, position_bias, time_bias, edges, q_times, k_times, grad_ptr,
    out, partial_out, before_silu, grad_scale, grad_positions, grad_times,
    q_row, q_head, k_row, k_head, v_row, v_head, grad_row, grad_head, scale_stride,
    alpha, divisor, window, full_tail, splits, q_rows,
    key_cache, value_cache, page_table, table_width, pages, PAGE: tl.constexpr,
    HEADS: tl.constexpr, A: tl.constexpr, V: tl.constexpr, GROUP: tl.constexpr,
    POSITIONS: tl.constexpr, BUCKETS: tl.constexpr, FAST: tl.constexpr, TF32: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SPLIT: tl.constexpr, PEEL: tl.constexpr,
    STAGES: tl.constexpr, BLOCK_BUCKETS: tl.constexpr, OUT_ROW: tl.constexpr, OUT_AT: tl.constexpr,
):
    """Sums over a query tile's keys: the output, or given `grad_ptr` dq and the small gradients.

    With `splits` above 1, that many programs share the keys, and each fills part of `partial_out`.
    With `page_table` the keys before the first query's are read from the caches.
    """
    program = tl.program_id(0)
    if splits is not None:
        split, program = program % splits, program // splits
    tile, head = program // HEADS, (program % HEADS).to(tl.int64)
    first, q_start, queries, k_start, sequence, walk = read_tile(plan, tile, window, full_tail)
    if first >= queries:
        return
    length, index = sequence[0], first + tl.arange(0, BLOCK_M)
    past = length - queries
    i = (index + past)[:, None]

    q_base = q_ptr + q_start * q_row + head * q_head
    k_base = k_ptr + k_start * k_row + head * k_head
    v_base = v_ptr + k_start * v_row + head * v_head
    if page_table is not None:
        page_table += read_sequence(plan, tile) * table_width
    q = _load_tile(q_base, q_row, first, queries, MASKED, BLOCK_M, A, SPLIT)
    half_alpha = 0.5 * alpha
    if time_bias is not None:
        q_time = load_times(q_times, q_start, index, queries)
    factor = tl.full((BLOCK_M, 1), 1.0, tl.float32) / tl.cast(divisor, tl.float32)
    if scale is not None:
        scaled = tl.where(length > 0, queries, 0)
        factor *= _row_scale(scale, scale_stride, q_start, index, scaled)[:, None]
    if grad_ptr is None:
        acc = zero_pieces(BLOCK_M, V, SPLIT)
    else:
        acc = zero_pieces(BLOCK_M, A, SPLIT)
        grad_base = grad_ptr + q_start * grad_row + head * grad_head
        grad = _load_tile(grad_base, grad_row, first, queries, MASKED, BLOCK_M, V, SPLIT)
    scale_sums = tl.zeros((BLOCK_M,), tl.float32)
    bucket_sums = tl.zeros((BLOCK_BUCKETS,), tl.float32)

    PEELED: tl.constexpr = CLEAR if page_table is None else IN_PAGES
    for PART in tl.static_range(PEELED if PEEL else WHOLE, WHOLE if PEEL else WHOLE + 1):
        if page_table is None:
            begin, end = 0, step_count(walk, PART)
        else:
            begin, end = paged_steps(walk, past, PART, BLOCK_N)
        if splits is not None:
            share = tl.cdiv(end - begin, splits)
            begin += split * share
            end = tl.minimum(begin + share, end)
        # Reading the page table takes its own stages, so as many tiles in flight need more.
        for step in tl.range(begin, end, num_stages=2 * STAGES - 1 if PART == IN_PAGES else None):
            start, masked = tile_of_step(walk, step, PART, False)
            if page_table is not None:
                if PART == MASKED:
                    start = tl.where(step < 0, past // BLOCK_N, start)
            start *= BLOCK_N
            j = start + tl.arange(0, BLOCK_N)
            if page_table is None:
                k = _load_tile(k_base, k_row, start, length, PART, BLOCK_N, A, SPLIT)
                v = _load_tile(v_base, v_row, start, length, PART, BLOCK_N, V, SPLIT)
            elif PART == CLEAR:
                k = _load_tile(k_base, k_row, start - past, queries, PART, BLOCK_N, A, SPLIT)
                v = _load_tile(v_base, v_row, start - past, queries, PART, BLOCK_N, V, SPLIT)
            elif PART == IN_PAGES:
                slot, found = slots_of_tile(page_table, start, pages, PAGE, BLOCK_N)
                k = load_cached(key_cache, slot, found, head, BLOCK_N, HEADS, A, SPLIT)
                v = load_cached(value_cache, slot, found, head, BLOCK_N, HEADS, V, SPLIT)
            else:
                new = j - past
                slot, found = slots_of(page_table, j, new < 0, pages, PAGE)
                k = load_cached_or_new(
                    key_cache, slot, found, k_base, k_row, new, queries, head, HEADS, A, SPLIT
                )
                v = load_cached_or_new(
                    value_cache, slot, found, v_base, v_row, new, queries, head, HEADS, V, SPLIT
                )
            gap = 0
            if time_bias is not None:
                gap = q_time[:, None] - load_times(k_times, k_start, j, length)[None, :]
            h, bucket = _half_scores(
                q, k, half_alpha, j[None, :] - i, gap, position_bias, time_bias, edges,
                POSITIONS, BUCKETS, TF32,
            )
            if PART > CLEAR:
                if masked:
                    h = tl.where(sees(i, j[None, :], sequence, GROUP), h, _HIDDEN)
            weight, _slope = silu_of_half(h, FAST)

            if grad_ptr is None:
                acc = add_product(acc, weight, v, TF32)
            else:
                d_weight = row_products(grad, v, TF32)
                d_h = half_silu_gradient(h, d_weight, FAST)
                acc = add_product(acc, d_h, k, TF32)
                if grad_scale is not None:
                    scale_sums += tl.sum(d_weight * weight, 1)
                d_bias = d_h * (0.5 * factor)
                if grad_positions is not None:
                    distance = diagonals(BLOCK_M, BLOCK_N)
                    sums = sum_diagonals(d_bias, distance)
                    at = position_index(distance + start - first - past, POSITIONS)
                    tl.atomic_add(grad_positions + at, sums, sums != 0, sem="relaxed")
                if grad_times is not None:
                    bucket_sums = add_by_bucket(bucket_sums, d_bias, bucket, d_bias != 0)

    row, own = q_start + index, index < queries
    if grad_ptr is None:
        if splits is not None:
            part, shared = split.to(tl.int64) * q_rows + row, own & (splits > 1)
            _store_tile(partial_out, None, part, shared, head, acc, factor, OUT_ROW, 0, V)
            own &= splits == 1
        _store_tile(out, None, row, own, head, acc, factor, OUT_ROW, OUT_AT, V)
    else:
        _store_tile(out, before_silu, row, own, head, acc, half_alpha * factor, OUT_ROW, OUT_AT, A)
    if grad_scale is not None:
        scale_sums /= tl.cast(divisor, tl.float32)
        tl.store(grad_scale + row * HEADS + head, scale_sums, own)
    if grad_times is not None:
        slot = tl.arange(0, BLOCK_BUCKETS)
        tl.atomic_add(grad_times + slot, bucket_sums, bucket_sums != 0, sem="relaxed")


@triton.jit(do_not_specialize=["divisor"])
def attention_key_kernel(
    plan, q_ptr, k_ptr, v_ptr, scale, position_bias, time_bias, edges, q_times, k_times, grad_ptr,
    grad_k, grad_v, before_silu,
    q_row, q_head, k_row, k_head, v_row, v_head, grad_row, grad_head, scale_stride,
    alpha, divisor, window, full_tail,
    HEADS: tl.constexpr, A: tl.constexpr, V: tl.constexpr, GROUP: tl.constexpr,
    POSITIONS: tl.constexpr, BUCKETS: tl.constexpr, FAST: tl.constexpr, TF32: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SPLIT: tl.constexpr, PEEL: tl.constexpr,
    DK_ROW: tl.constexpr, DK_AT: tl.constexpr, DV_ROW: tl.constexpr, DV_AT: tl.constexpr,
):
    """Sums over a key tile's queries: dk and dv, which without `grad_v` both go into `grad_k`."""
    tile, head = tl.program_id(0) // HEADS, (tl.program_id(0) % HEADS).to(tl.int64)
    first, q_start, queries, k_start, sequence, walk = read_tile(plan, tile, window, full_tail)
    length, j = sequence[0], first + tl.arange(0, BLOCK_N)
    if first >= length:
        return

    q_base = q_ptr + q_start * q_row + head * q_head
    k_base = k_ptr + k_start * k_row + head * k_head
    v_base = v_ptr + k_start * v_row + head * v_head
    grad_base = grad_ptr + q_start * grad_row + head * grad_head
    k = _load_tile(k_base, k_row, first, length, MASKED, BLOCK_N, A, SPLIT)
    v = _load_tile(v_base, v_row, first, length, MASKED, BLOCK_N, V, SPLIT)
    half_alpha = 0.5 * alpha
    if time_bias is not None:
        k_time = load_times(k_times, k_start, j, length)
    d_k, d_v = zero_pieces(BLOCK_N, A, SPLIT), zero_pieces(BLOCK_N, V, SPLIT)

    for PART in tl.static_range(CLEAR if PEEL else WHOLE, WHOLE if PEEL else WHOLE + 1):
        for step in range(step_count(walk, PART)):
            start, masked = tile_of_step(walk, step, PART, True)
            start *= BLOCK_M
            index = start + tl.arange(0, BLOCK_M)
            i = (index + (length - queries))[None, :]
            q = _load_tile(q_base, q_row, start, queries, PART, BLOCK_M, A, SPLIT)
            grad = _load_tile(grad_base, grad_row, start, queries, PART, BLOCK_M, V, SPLIT)
            gap = 0
            if time_bias is not None:
                gap = load_times(q_times, q_start, index, queries)[None, :] - k_time[:, None]
            h, _bucket = _half_scores(
                k, q, half_alpha, j[:, None] - i, gap, position_bias, time_bias, edges,
                POSITIONS, BUCKETS, TF32,
            )
            if PART != CLEAR:
                if masked:
                    h = tl.where(is_seen(j[:, None], i, sequence, GROUP), h, _HIDDEN)
            weight, _slope = silu_of_half(h, FAST)
            d_h = half_silu_gradient(h, row_products(v, grad, TF32), FAST)
            if scale is not None:
                row_scale = _row_scale(scale, scale_stride, q_start, index, queries)[None, :]
                weight, d_h = weight * row_scale, d_h * row_scale
            d_v = add_product(d_v, weight, grad, TF32)
            d_k = add_product(d_k, d_h, q, TF32)

    row, own, factor = k_start + j, j < length, 1.0 / tl.cast(divisor, tl.float32)
    _store_tile(grad_k, before_silu, row, own, head, d_k, half_alpha * factor, DK_ROW, DK_AT, A)
    if grad_v is None:
        _store_tile(grad_k, before_silu, row, own, head, d_v, factor, DV_ROW, DV_AT, V)
    else:
        _store_tile(grad_v, before_silu, row, own, head, d_v, factor, DV_ROW, DV_AT, V)

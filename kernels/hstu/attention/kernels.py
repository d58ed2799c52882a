"""The forward, dq, and dk/dv kernels. Each program owns one tile of one head.

Separate backward kernels need no atomics and no float32 buffer. Scores are kept halved, as
`silu_of_half` takes them, and the divisor is applied once at the end.

The tile that a program holds stays in shared memory. Holding it in registers is faster, but
Triton 3.6's ptxas then overwrites it in the loop for some widths, with no error.
"""

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import dot, silu_of_half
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
    MASKED,
    WHOLE,
    is_allowed,
    step_count,
    tile_of_step,
    visible_keys,
    walk_keys,
    walk_queries,
)
from opsreg.kernels.hstu.attention.plan import (
    CONTEXT,
    FIELDS,
    FIRST,
    K_START,
    LENGTH,
    MOST,
    Q_START,
    QUERIES,
    TARGETS,
)

_HIDDEN = tl.constexpr(-1024.0)
"""A half score at which SiLU and its derivative are exactly 0, by either formula."""


@triton.jit
def _load_tile(
    base, stride, first, count, PART: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):
    """Rows past `count` read as zero, so nothing of the next sequence gets in."""
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    pointers = base + first.to(tl.int64) * stride + (row.to(tl.int64) * stride + column)
    if WIDTH < BLOCK:
        tile = tl.load(pointers, (row < count - first) & (column < WIDTH), other=0.0)
    elif PART != CLEAR:
        tile = tl.load(pointers, row < count - first, other=0.0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def _store_tile(
    out, before_silu, row, own, head, tile,
    ROW: tl.constexpr, AT: tl.constexpr, WIDTH: tl.constexpr,
):
    """Into rows of ROW elements, whose heads begin at column AT."""
    column = tl.arange(0, tile.shape[1])[None, :]
    at, mask = row[:, None] * ROW + (AT + head * WIDTH) + column, own[:, None] & (column < WIDTH)
    if before_silu is not None:
        z = tl.load(before_silu + at, mask, other=0.0).to(tl.float32)
        tile *= silu_of_half(0.5 * z, False)[1]
    tl.store(out + at, tile, mask)


@triton.jit
def _half_scores(
    a, b, half_alpha, distance, gap, position_bias, time_bias, edges,
    POSITIONS: tl.constexpr, BUCKETS: tl.constexpr, TF32: tl.constexpr,
):
    """(alpha · a @ bᵀ + bias) / 2, and each score's time bucket."""
    h = dot(a, tl.trans(b), None, TF32) * half_alpha
    bucket = 0
    if position_bias is not None:
        h += 0.5 * tl.load(position_bias + position_index(distance, POSITIONS)).to(tl.float32)
    if time_bias is not None:
        bucket = time_bucket(gap, edges, BUCKETS)
        h += 0.5 * tl.load(time_bias + bucket).to(tl.float32)
    return h, bucket


@triton.jit
def _as_count(x):
    return tl.minimum(tl.cast(x, tl.int64), MOST).to(tl.int32)


@triton.jit
def _row_scale(scale, scale_stride, q_start, index, queries):
    at = scale + (q_start + index) * scale_stride
    return tl.load(at, index < queries, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["divisor", "splits", "q_rows"])
def attention_query_kernel(
    plan, q_ptr, k_ptr, v_ptr, scale, position_bias, time_bias, edges, q_times, k_times, grad_ptr,
    out, partial_out, before_silu, grad_scale, grad_positions, grad_times,
    q_row, q_head, k_row, k_head, v_row, v_head, grad_row, grad_head, scale_stride,
    alpha, divisor, window, full_tail, splits, q_rows,
    HEADS: tl.constexpr, A: tl.constexpr, V: tl.constexpr, GROUP: tl.constexpr,
    POSITIONS: tl.constexpr, BUCKETS: tl.constexpr, FAST: tl.constexpr, TF32: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_A: tl.constexpr, BLOCK_V: tl.constexpr,
    BLOCK_BUCKETS: tl.constexpr, OUT_ROW: tl.constexpr, OUT_AT: tl.constexpr,
    PEEL: tl.constexpr,
):
    """Sums over a query tile's keys: the output, or given `grad_ptr` dq and the small gradients.

    With `splits` above 1, that many programs share the keys, and each fills part of `partial_out`.
    """
    program = tl.program_id(0)
    if splits is not None:
        split, program = program % splits, program // splits
    tile, head = plan + (program // HEADS).to(tl.int64) * FIELDS, (program % HEADS).to(tl.int64)
    first, queries = tl.load(tile + FIRST).to(tl.int32), tl.load(tile + QUERIES).to(tl.int32)
    q_start, k_start = tl.load(tile + Q_START), tl.load(tile + K_START)
    length = tl.load(tile + LENGTH).to(tl.int32)
    sequence = length, tl.load(tile + TARGETS).to(tl.int32), tl.load(tile + CONTEXT).to(tl.int32)

    index = first + tl.arange(0, BLOCK_M)
    i = index + (length - queries)
    window, full_tail = _as_count(window), _as_count(full_tail)
    visible = visible_keys(i, sequence, window, full_tail, GROUP)
    walk = walk_keys(visible, length, first >= queries, BLOCK_N)

    q_base = q_ptr + q_start * q_row + head * q_head
    k_base = k_ptr + k_start * k_row + head * k_head
    v_base = v_ptr + k_start * v_row + head * v_head
    q = _load_tile(q_base, q_row, first, queries, MASKED, BLOCK_M, A, BLOCK_A)
    half_alpha = 0.5 * tl.cast(alpha, tl.float32)
    factor = tl.full((BLOCK_M,), 1.0, tl.float32) / tl.cast(divisor, tl.float32)
    if scale is not None:
        factor *= _row_scale(scale, scale_stride, q_start, index, tl.where(length > 0, queries, 0))
    if time_bias is not None:
        q_time = load_times(q_times, q_start, index, queries)
    if grad_ptr is None:
        acc = tl.zeros((BLOCK_M, BLOCK_V), tl.float32)
    else:
        acc = tl.zeros((BLOCK_M, BLOCK_A), tl.float32)
        grad_base = grad_ptr + q_start * grad_row + head * grad_head
        grad = _load_tile(grad_base, grad_row, first, queries, MASKED, BLOCK_M, V, BLOCK_V)
    scale_sums = tl.zeros((BLOCK_M,), tl.float32)
    bucket_sums = tl.zeros((BLOCK_BUCKETS,), tl.float32)

    for PART in tl.static_range(CLEAR if PEEL else WHOLE, WHOLE if PEEL else WHOLE + 1):
        begin, end = 0, step_count(walk, PART)
        if splits is not None:
            share = tl.cdiv(end, splits)
            begin, end = split * share, tl.minimum(split * share + share, end)
        for step in range(begin, end):
            start, masked = tile_of_step(walk, step, PART, False)
            start *= BLOCK_N
            j = start + tl.arange(0, BLOCK_N)
            k = _load_tile(k_base, k_row, start, length, PART, BLOCK_N, A, BLOCK_A)
            v = _load_tile(v_base, v_row, start, length, PART, BLOCK_N, V, BLOCK_V)
            gap = 0
            if time_bias is not None:
                gap = q_time[:, None] - load_times(k_times, k_start, j, length)[None, :]
            h, bucket = _half_scores(
                q, k, half_alpha, j[None, :] - i[:, None], gap, position_bias, time_bias, edges,
                POSITIONS, BUCKETS, TF32,
            )
            if PART != CLEAR:
                if masked:
                    h = tl.where(is_allowed(visible, j, 0), h, _HIDDEN)
            weight, slope = silu_of_half(h, FAST)

            if grad_ptr is None:
                acc = dot(weight.to(v.dtype), v, acc, TF32)
            else:
                d_weight = dot(grad, tl.trans(v), None, TF32)
                d_score = d_weight * slope
                acc = dot(d_score.to(k.dtype), k, acc, TF32)
                if grad_scale is not None:
                    scale_sums += tl.sum(d_weight * weight, 1)
                d_bias = d_score * factor[:, None]
                if grad_positions is not None:
                    distance = diagonals(BLOCK_M, BLOCK_N)
                    sums = sum_diagonals(d_bias, distance)
                    at = position_index(distance + start - first - (length - queries), POSITIONS)
                    tl.atomic_add(grad_positions + at, sums, sums != 0, sem="relaxed")
                if grad_times is not None:
                    bucket_sums = add_by_bucket(bucket_sums, d_bias, bucket, d_bias != 0)

    row, own = q_start + index, index < queries
    if grad_ptr is None:
        acc *= factor[:, None]
        if splits is not None:
            part_row = split.to(tl.int64) * q_rows + row
            _store_tile(partial_out, None, part_row, own & (splits > 1), head, acc, OUT_ROW, 0, V)
            own &= splits == 1
        _store_tile(out, None, row, own, head, acc, OUT_ROW, OUT_AT, V)
    else:
        acc *= (2.0 * half_alpha * factor)[:, None]
        _store_tile(out, before_silu, row, own, head, acc, OUT_ROW, OUT_AT, A)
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
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_A: tl.constexpr, BLOCK_V: tl.constexpr,
    DK_ROW: tl.constexpr, DK_AT: tl.constexpr, DV_ROW: tl.constexpr, DV_AT: tl.constexpr,
    PEEL: tl.constexpr,
):
    """Sums over a key tile's queries: dk and dv, which without `grad_v` both go into `grad_k`."""
    program = tl.program_id(0)
    tile, head = plan + (program // HEADS).to(tl.int64) * FIELDS, (program % HEADS).to(tl.int64)
    first, queries = tl.load(tile + FIRST).to(tl.int32), tl.load(tile + QUERIES).to(tl.int32)
    q_start, k_start = tl.load(tile + Q_START), tl.load(tile + K_START)
    length = tl.load(tile + LENGTH).to(tl.int32)
    sequence = length, tl.load(tile + TARGETS).to(tl.int32), tl.load(tile + CONTEXT).to(tl.int32)

    j = first + tl.arange(0, BLOCK_N)
    window, full_tail = _as_count(window), _as_count(full_tail)
    walk = walk_queries(
        first, first + BLOCK_N - 1, sequence, queries, window, full_tail, first >= length,
        GROUP, BLOCK_M,
    )

    q_base = q_ptr + q_start * q_row + head * q_head
    k_base = k_ptr + k_start * k_row + head * k_head
    v_base = v_ptr + k_start * v_row + head * v_head
    grad_base = grad_ptr + q_start * grad_row + head * grad_head
    k = _load_tile(k_base, k_row, first, length, MASKED, BLOCK_N, A, BLOCK_A)
    v = _load_tile(v_base, v_row, first, length, MASKED, BLOCK_N, V, BLOCK_V)
    half_alpha = 0.5 * tl.cast(alpha, tl.float32)
    if time_bias is not None:
        k_time = load_times(k_times, k_start, j, length)
    d_k = tl.zeros((BLOCK_N, BLOCK_A), tl.float32)
    d_v = tl.zeros((BLOCK_N, BLOCK_V), tl.float32)

    for PART in tl.static_range(CLEAR if PEEL else WHOLE, WHOLE if PEEL else WHOLE + 1):
        for step in range(step_count(walk, PART)):
            start, masked = tile_of_step(walk, step, PART, True)
            start *= BLOCK_M
            index = start + tl.arange(0, BLOCK_M)
            i = index + (length - queries)
            q = _load_tile(q_base, q_row, start, queries, PART, BLOCK_M, A, BLOCK_A)
            grad = _load_tile(grad_base, grad_row, start, queries, PART, BLOCK_M, V, BLOCK_V)
            gap = 0
            if time_bias is not None:
                gap = load_times(q_times, q_start, index, queries)[None, :] - k_time[:, None]
            h, _bucket = _half_scores(
                k, q, half_alpha, j[:, None] - i[None, :], gap, position_bias, time_bias, edges,
                POSITIONS, BUCKETS, TF32,
            )
            if PART != CLEAR:
                if masked:
                    visible = visible_keys(i, sequence, window, full_tail, GROUP)
                    h = tl.where(is_allowed(visible, j, 1), h, _HIDDEN)
            weight, slope = silu_of_half(h, FAST)
            if scale is not None:
                row_scale = _row_scale(scale, scale_stride, q_start, index, queries)[None, :]
                weight, slope = weight * row_scale, slope * row_scale
            d_v = dot(weight.to(grad.dtype), grad, d_v, TF32)
            d_score = dot(v, tl.trans(grad), None, TF32) * slope
            d_k = dot(d_score.to(q.dtype), q, d_k, TF32)

    factor = 1.0 / tl.cast(divisor, tl.float32)
    d_k, d_v = d_k * (2.0 * half_alpha * factor), d_v * factor
    _store_tile(grad_k, before_silu, k_start + j, j < length, head, d_k, DK_ROW, DK_AT, A)
    if grad_v is None:
        _store_tile(grad_k, before_silu, k_start + j, j < length, head, d_v, DV_ROW, DV_AT, V)
    else:
        _store_tile(grad_v, before_silu, k_start + j, j < length, head, d_v, DV_ROW, DV_AT, V)

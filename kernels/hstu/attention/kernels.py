"""The forward, dq, and dk/dv kernels. Each program owns one tile of one head, or of a few.

Separate backward kernels need no atomics and no float32 buffer. Scores are kept halved, as
`silu_of_half` takes them, and the divisor is applied once at the end.

The tile that a program holds stays in shared memory. In registers it is no faster, and Triton
3.6's ptxas then overwrites it in the loop for some widths, with no error. Loads use no TMA, since
making descriptors pays only in a persistent kernel, as `hopper` is.
"""

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import half_silu_gradient, silu_of_half
from opsreg.kernels.hstu.attention.arguments import Output
from opsreg.kernels.hstu.attention.bias import (
    add_by_bucket,
    add_by_position,
    half_bias,
    load_times,
    paged_times,
)
from opsreg.kernels.hstu.attention.mask import (
    CLEAR,
    HIDDEN,
    IN_PAGES,
    MASKED,
    WHOLE,
    is_seen,
    paged_steps,
    sees,
    step_count,
    tile_of_step,
)
from opsreg.kernels.hstu.attention.schedule import read_sequence, read_tile
from opsreg.kernels.paged.pages import head_of, list_pages, load_rows, locate
from opsreg.kernels.pieces import add_product, load_pieces, row_products, zero_pieces
from opsreg.kernels.splitting import share_of
from opsreg.launching import grouped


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
def _load_cached_or_new(cache, head, base, stride, located, new_row, count, SPLIT: tl.constexpr):
    """Each row from the cache, or from `new_row` 0 on from the call's own `count` rows."""
    page, row, found = located
    own = base + new_row.to(tl.int64) * stride
    cached = head_of(cache, head) + page * cache.PAGE_STRIDE + row * cache.ROW_STRIDE
    mask = tl.where(new_row >= 0, new_row < count, found)
    return load_pieces(tl.where(new_row >= 0, own, cached), 0, mask, cache.WIDTH, SPLIT)


@triton.jit
def _store_tile(out, row, own, head, tile, factor, WIDTH: tl.constexpr):
    """`tile · factor`, into an `Output`."""
    for n in tl.static_range(len(tile)):
        column = n * tile[0].shape[1] + tl.arange(0, tile[n].shape[1])[None, :]
        at = row[:, None] * out.ROW + (head * WIDTH + out.AT) + column
        mask, piece = own[:, None] & (column < WIDTH), tile[n] * factor
        if out.before_silu is not None:
            z = tl.load(out.before_silu + at, mask, other=0.0).to(tl.float32)
            piece *= silu_of_half(0.5 * z, False)[1]
        tl.store(out.start + at, piece, mask)


@triton.jit
def _load_heads(x, first_row, head, first, count, ROWS: tl.constexpr, WIDTH: tl.constexpr, form):
    """The tile that a program holds, for each of its heads."""
    tiles = ()
    for n in tl.static_range(form.TOGETHER):
        base, stride = _head_of(x, first_row, head + n)
        tiles += (_load_tile(base, stride, first, count, MASKED, ROWS, WIDTH, form.SPLIT),)
    return tiles


@triton.jit
def _zero_heads(ROWS: tl.constexpr, WIDTH: tl.constexpr, form):
    tiles = ()
    for _ in tl.static_range(form.TOGETHER):
        tiles += (zero_pieces(ROWS, WIDTH, form.SPLIT),)
    return tiles


@triton.jit
def _half_scores(a, b, half_alpha, added, bias, TF32: tl.constexpr):
    h = row_products(a, b, TF32) * half_alpha
    if bias.positions is not None or bias.times is not None:
        h += added
    return h


@triton.jit
def _tile_and_head(program, form):
    """The first of the program's heads."""
    PROGRAMS: tl.constexpr = form.HEADS // form.TOGETHER
    return program // PROGRAMS, (program % PROGRAMS * form.TOGETHER).to(tl.int64)


@triton.jit
def _head_of(x, first_row, head):
    return x.start + first_row * x.row_stride + head * x.head_stride, x.row_stride


@triton.jit
def _row_scale(scale, scale_stride, q_start, index, queries):
    at = scale + (q_start + index) * scale_stride
    return tl.load(at, index < queries, other=0.0).to(tl.float32)


@triton.jit
def _first_key(walk, step, past, PART: tl.constexpr, PAGED: tl.constexpr, BLOCK_N: tl.constexpr):
    """Of a step's tile, and whether that needs the mask. `paged_steps` says what step -1 is."""
    tile, masked = tile_of_step(walk, step, PART, False)
    if PAGED and PART == MASKED:
        tile = tl.where(step < 0, past // BLOCK_N, tile)
    return tile * BLOCK_N, masked


@grouped
@triton.jit(do_not_specialize=["divisor", "splits", "page_table"])
def attention_query_kernel(
    schedule, form, q_rows, k_rows, v_rows, grad_rows, bias, scale, scale_stride,
    alpha, divisor, window, full_tail, out, small, splits, k_cache, v_cache, page_table,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PEEL: tl.constexpr,
):
    """Sums over a query tile's keys: the output, or given `grad_rows` dq and the `small` gradients.

    With a `page_table` the keys before the first query's are read from the caches.
    """
    HEADS: tl.constexpr = form.HEADS
    A: tl.constexpr = form.A
    V: tl.constexpr = form.V
    SPLIT: tl.constexpr = form.SPLIT
    program = tl.program_id(0)
    if splits.parts is not None:
        programs = tl.cast(splits.programs, tl.int32)
        split, program = program % programs, program // programs
    tile, head = _tile_and_head(program, form)
    first, q_start, queries, k_start, sequence, walk = read_tile(schedule, tile, window, full_tail)
    if first >= queries:
        return
    length, index = sequence[0], first + tl.arange(0, BLOCK_M)
    past = length - queries
    i = (index + past)[:, None]

    if page_table is not None:
        table = page_table.start + read_sequence(schedule, tile) * page_table.columns
    q = _load_heads(q_rows, q_start, head, first, queries, BLOCK_M, A, form)
    half_alpha = 0.5 * alpha
    if bias.times is not None:
        q_time = load_times(bias.q_times, q_start, index, queries)
    factor = tl.full((BLOCK_M, 1), 1.0, tl.float32) / tl.cast(divisor, tl.float32)
    if scale is not None:
        scaled = tl.where(length > 0, queries, 0)
        factor *= _row_scale(scale, scale_stride, q_start, index, scaled)[:, None]
    acc = _zero_heads(BLOCK_M, V if grad_rows is None else A, form)
    if grad_rows is not None:
        grad = _load_heads(grad_rows, q_start, head, first, queries, BLOCK_M, V, form)
    scale_sums = tl.zeros((BLOCK_M,), tl.float32)

    PEELED: tl.constexpr = CLEAR if page_table is None else IN_PAGES
    for PART in tl.static_range(PEELED if PEEL else WHOLE, WHOLE if PEEL else WHOLE + 1):
        if page_table is None:
            begin, end = 0, step_count(walk, PART)
        else:
            begin, end = paged_steps(walk, past, PART, BLOCK_N)
        if splits.parts is not None:
            begin, end = share_of(begin, end, split, programs, 0)
        if page_table is not None and PART != CLEAR:
            upcoming = _first_key(walk, begin, past, PART, True, BLOCK_N)[0]
            ahead = list_pages(table, upcoming, past, k_cache.PAGE, BLOCK_N)
        for step in range(begin, end):
            start, masked = _first_key(walk, step, past, PART, page_table is not None, BLOCK_N)
            j = start + tl.arange(0, BLOCK_N)
            if page_table is not None and PART != CLEAR:
                upcoming = _first_key(walk, step + 1, past, PART, True, BLOCK_N)[0]
                listed, ahead = ahead, list_pages(table, upcoming, past, k_cache.PAGE, BLOCK_N)
                located = locate(listed, start, page_table.pages, k_cache.PAGE, BLOCK_N)
            gap = 0
            if bias.times is not None:
                if page_table is None:
                    k_time = load_times(bias.k_times, k_start, j, length)
                else:
                    pages = page_table.pages
                    k_time = paged_times(bias, table, pages, k_start, j, past, length, k_cache.PAGE)
                gap = q_time[:, None] - k_time[None, :]
            added, bucket = half_bias(bias, j[None, :] - i, gap, form.FAST)

            sums, d_bias = (), 0.0
            for n in tl.static_range(form.TOGETHER):
                k_base, k_row = _head_of(k_rows, k_start, head + n)
                v_base, v_row = _head_of(v_rows, k_start, head + n)
                if page_table is None:
                    k = _load_tile(k_base, k_row, start, length, PART, BLOCK_N, A, SPLIT)
                    v = _load_tile(v_base, v_row, start, length, PART, BLOCK_N, V, SPLIT)
                elif PART == CLEAR:
                    k = _load_tile(k_base, k_row, start - past, queries, PART, BLOCK_N, A, SPLIT)
                    v = _load_tile(v_base, v_row, start - past, queries, PART, BLOCK_N, V, SPLIT)
                elif PART == IN_PAGES:
                    k = load_rows(head_of(k_cache, head + n), k_cache, *located, SPLIT)
                    v = load_rows(head_of(v_cache, head + n), v_cache, *located, SPLIT)
                else:
                    new = located, (j - past)[:, None], queries
                    k = _load_cached_or_new(k_cache, head + n, k_base, k_row, *new, SPLIT)
                    v = _load_cached_or_new(v_cache, head + n, v_base, v_row, *new, SPLIT)
                h = _half_scores(q[n], k, half_alpha, added, bias, form.TF32)
                if PART > CLEAR:
                    if masked:
                        h = tl.where(sees(i, j[None, :], sequence, form.GROUP), h, HIDDEN)
                weight, _slope = silu_of_half(h, form.FAST)
                if grad_rows is None:
                    sums += (add_product(acc[n], weight, v, form.TF32),)
                else:
                    d_weight = row_products(grad[n], v, form.TF32)
                    d_h = half_silu_gradient(h, d_weight, form.FAST)
                    sums += (add_product(acc[n], d_h, k, form.TF32),)
                    if small.scale is not None:
                        scale_sums += tl.sum(d_weight * weight, 1)
                    d_bias += d_h
            acc = sums
            if small.positions is not None:
                corner = start - first - past
                add_by_position(small.positions, d_bias * (0.5 * factor), corner, bias.POSITIONS)
            if small.times is not None:
                add_by_bucket(small.times, d_bias * (0.5 * factor), bucket, bias.BUCKETS)

    row, own = q_start + index, index < queries
    for n in tl.static_range(form.TOGETHER):
        if grad_rows is not None:
            _store_tile(out, row, own, head + n, acc[n], half_alpha * factor, A)
        elif splits.parts is None:
            _store_tile(out, row, own, head + n, acc[n], factor, V)
        else:
            part = (row * HEADS + head + n) * programs + split
            parts = Output(splits.parts, None, V, 0)
            _store_tile(parts, part, own & (programs > 1), 0, acc[n], factor, V)
            _store_tile(out, row, own & (programs == 1), head + n, acc[n], factor, V)
    if small.scale is not None:
        scale_sums /= tl.cast(divisor, tl.float32)
        tl.store(small.scale + (row * HEADS + head) // form.TOGETHER, scale_sums, own)


@triton.jit(do_not_specialize=["divisor"])
def attention_key_kernel(
    schedule, form, q_rows, k_rows, v_rows, grad_rows, bias, scale, scale_stride,
    alpha, divisor, window, full_tail, grad_k, grad_v,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PEEL: tl.constexpr,
):
    """Sums over a key tile's queries: dk and dv, which go into one buffer if `grad_v` has none."""
    A: tl.constexpr = form.A
    V: tl.constexpr = form.V
    SPLIT: tl.constexpr = form.SPLIT
    tile, head = _tile_and_head(tl.program_id(0), form)
    first, q_start, queries, k_start, sequence, walk = read_tile(schedule, tile, window, full_tail)
    length, j = sequence[0], first + tl.arange(0, BLOCK_N)
    if first >= length:
        return

    k = _load_heads(k_rows, k_start, head, first, length, BLOCK_N, A, form)
    v = _load_heads(v_rows, k_start, head, first, length, BLOCK_N, V, form)
    half_alpha = 0.5 * alpha
    if bias.times is not None:
        k_time = load_times(bias.k_times, k_start, j, length)
    d_k, d_v = _zero_heads(BLOCK_N, A, form), _zero_heads(BLOCK_N, V, form)

    for PART in tl.static_range(CLEAR if PEEL else WHOLE, WHOLE if PEEL else WHOLE + 1):
        for step in range(step_count(walk, PART)):
            start, masked = tile_of_step(walk, step, PART, True)
            start *= BLOCK_M
            index = start + tl.arange(0, BLOCK_M)
            i = (index + (length - queries))[None, :]
            gap = 0
            if bias.times is not None:
                gap = load_times(bias.q_times, q_start, index, queries)[None, :] - k_time[:, None]
            added, _bucket = half_bias(bias, j[:, None] - i, gap, form.FAST)

            k_sums, v_sums = (), ()
            for n in tl.static_range(form.TOGETHER):
                q_base, q_row = _head_of(q_rows, q_start, head + n)
                grad_base, grad_row = _head_of(grad_rows, q_start, head + n)
                q = _load_tile(q_base, q_row, start, queries, PART, BLOCK_M, A, SPLIT)
                grad = _load_tile(grad_base, grad_row, start, queries, PART, BLOCK_M, V, SPLIT)
                h = _half_scores(k[n], q, half_alpha, added, bias, form.TF32)
                if PART != CLEAR:
                    if masked:
                        h = tl.where(is_seen(j[:, None], i, sequence, form.GROUP), h, HIDDEN)
                weight, _slope = silu_of_half(h, form.FAST)
                d_h = half_silu_gradient(h, row_products(v[n], grad, form.TF32), form.FAST)
                if scale is not None:
                    row_scale = _row_scale(scale, scale_stride, q_start, index, queries)[None, :]
                    weight, d_h = weight * row_scale, d_h * row_scale
                v_sums += (add_product(d_v[n], weight, grad, form.TF32),)
                k_sums += (add_product(d_k[n], d_h, q, form.TF32),)
            d_k, d_v = k_sums, v_sums

    row, own, factor = k_start + j, j < length, 1.0 / tl.cast(divisor, tl.float32)
    for n in tl.static_range(form.TOGETHER):
        _store_tile(grad_k, row, own, head + n, d_k[n], half_alpha * factor, A)
        if grad_v.start is None:
            beside = Output(grad_k.start, grad_k.before_silu, grad_v.ROW, grad_v.AT)
            _store_tile(beside, row, own, head + n, d_v[n], factor, V)
        else:
            _store_tile(grad_v, row, own, head + n, d_v[n], factor, V)

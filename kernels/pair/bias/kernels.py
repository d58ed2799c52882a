"""Residual, norm, projection and mask, in one pass over the pair each way.

The norm's weight is folded into the projection, so that each run of columns is multiplied as it
comes, and the statistics apply to the few results. Those results also give the backward the sums
that a norm's gradient needs, so it too never holds a whole row. NORM is 0 for none, 1 for RMS
and 2 for a layer norm.
"""



from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import block_range
from opsreg.kernels.products import multiply, multiply_now


@triton.jit
def fold_kernel(
    weight, bias, norm_weight, norm_bias, folded, centered, offsets,
    WIDTH: tl.constexpr, NORM: tl.constexpr, BLOCK: tl.constexpr,
):
    head, column = tl.program_id(0), tl.arange(0, BLOCK)
    at, inside = head * WIDTH + column, column < WIDTH
    row = tl.load(weight + at, inside, other=0.0).to(tl.float32)
    constant = tl.zeros((), tl.float32)
    if bias is not None:
        constant += tl.load(bias + head).to(tl.float32)
    if norm_bias is not None:
        constant += tl.sum(row * tl.load(norm_bias + column, inside, other=0.0).to(tl.float32))
    if norm_weight is not None:
        row *= tl.load(norm_weight + column, inside, other=0.0).to(tl.float32)
    rounded = row.to(folded.dtype.element_ty)
    total = tl.sum(rounded.to(tl.float32))
    tl.store(folded + at, rounded, inside)
    if NORM == 2:
        rounded = ((rounded - total / WIDTH) * (WIDTH > 1)).to(rounded.dtype)
    tl.store(centered + at, rounded, inside)
    tl.store(offsets + 2 * head, total)
    tl.store(offsets + 2 * head + 1, constant)


@triton.jit
def _updated(pair, update, at, mask):
    z = tl.load(pair + at, mask, other=0.0)
    if update is not None:
        z = (z.to(tl.float32) + tl.load(update + at, mask, other=0.0).to(tl.float32)).to(z.dtype)
    return z


@triton.jit(do_not_specialize=["area", "keys"])
def project_kernel(
    pair, update, folded, offsets, mask, out_pair, out, standard, means, inverse_deviations,
    area, keys, eps, inf,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, NORM: tl.constexpr, MASKS_KEYS: tl.constexpr,
    PASSES: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
):
    tiles = tl.cdiv(area, BLOCK_P)
    batch = tl.program_id(0).to(tl.int64) // tiles
    pixel = block_range(tl.program_id(0).to(tl.int64) % tiles * BLOCK_P, BLOCK_P)[:, None]
    row, real = batch * area + pixel, pixel < area
    head, lane = tl.arange(0, BLOCK_H)[None, :], tl.arange(0, BLOCK_C)

    # Moments about the mean of the first columns lose nothing to a large mean.
    pivot = tl.zeros((BLOCK_P, 1), tl.float32)
    if NORM == 2:
        some = _updated(pair, update, row * WIDTH + lane[None, :], real & (lane[None, :] < WIDTH))
        pivot = tl.sum(some.to(tl.float32), 1)[:, None] / min(WIDTH, BLOCK_C)
    sums = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    squares = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    acc = tl.zeros((BLOCK_P, BLOCK_H), tl.float32)
    for start in range(0, WIDTH, BLOCK_C):
        column = start + lane
        at, inside = row * WIDTH + column[None, :], real & (column[None, :] < WIDTH)
        z = _updated(pair, update, at, inside)
        if update is not None:
            tl.store(out_pair + at, z, inside)
        moved = z.to(tl.float32) - pivot
        if WIDTH % BLOCK_C != 0:
            moved = tl.where(column[None, :] < WIDTH, moved, 0.0)
        sums += moved
        squares += moved * moved
        in_weights = (head < HEADS) & (column[:, None] < WIDTH)
        weights = tl.load(folded + head * WIDTH + column[:, None], in_weights, other=0.0)
        acc = multiply_now(moved if weights.dtype == tl.float32 else z, weights, acc, PASSES)

    if NORM > 0:
        mean, variance = pivot, tl.sum(squares, 1)[:, None] / WIDTH
        if NORM == 2:
            rest = tl.sum(sums, 1)[:, None] / WIDTH
            mean, variance = pivot + rest, tl.maximum(variance - rest * rest, 0.0)
            total = tl.load(offsets + 2 * head, head < HEADS, other=0.0)
            acc -= (rest if folded.dtype.element_ty == tl.float32 else mean) * total
        inverse_deviation = 1.0 / tl.sqrt_rn(variance + tl.cast(eps, tl.float32))
        acc *= inverse_deviation
        if standard is not None:
            tl.store(standard + row * BLOCK_H + head, acc, real)
            tl.store(means + row, mean, real)
            tl.store(inverse_deviations + row, inverse_deviation, real)
    acc += tl.load(offsets + 2 * head + 1, head < HEADS, other=0.0)
    if mask is not None:
        valid = tl.load(mask + (batch * keys + pixel % keys if MASKS_KEYS else row), real, other=0)
        acc -= tl.cast(inf, tl.float32) * (1.0 - valid.to(tl.float32))
    tl.store(out + (batch * HEADS + head) * area + pixel, acc, real & (head < HEADS))


@triton.jit(do_not_specialize=["area"])
def gather_gradients_kernel(
    grad, standard, inverse_deviations, by_pixel, slopes, area,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, SCALED: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_P: tl.constexpr,
):
    """Lays the gradient out by pixel, and finds the mean of its product with the normed row."""
    tiles = tl.cdiv(area, BLOCK_P)
    entry, head = tl.program_id(0).to(tl.int64) // tiles, tl.arange(0, BLOCK_H)[None, :]
    pixel = block_range(tl.program_id(0).to(tl.int64) % tiles * BLOCK_P, BLOCK_P)[:, None]
    row, real = entry * area + pixel, pixel < area
    d = tl.load(grad + (entry * HEADS + head) * area + pixel, real & (head < HEADS), other=0.0)
    d = d.to(tl.float32)
    if standard is not None:
        inverse_deviation = tl.load(inverse_deviations + row, real, other=0.0)
        results = tl.load(standard + row * BLOCK_H + head, real, other=0.0).to(tl.float32)
        slope = tl.sum(d * results, 1)[:, None] / WIDTH
        tl.store(slopes + row, slope * inverse_deviation * inverse_deviation, real)
        if SCALED:
            d *= inverse_deviation
    tl.store(by_pixel + row * BLOCK_H + head, d, real)


@triton.jit(do_not_specialize=["pixels"])
def grad_pair_kernel(
    pair, centered, means, inverse_deviations, by_pixel, slopes, bypass, grad_pair, partial_sums,
    pixels, HEADS: tl.constexpr, WIDTH: tl.constexpr, NORM: tl.constexpr, SCALED: tl.constexpr,
    PASSES: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
    STAGES: tl.constexpr,
):
    """A program takes one run of columns, and sums a part of the folded weight's gradient.

    If the gradient came SCALED by 1 / deviation, that sum is of the pair as it is, not centred.
    """
    RUNS: tl.constexpr = (WIDTH + BLOCK_C - 1) // BLOCK_C
    program, pixel = tl.program_id(0) // RUNS, tl.arange(0, BLOCK_P)
    head, column = tl.arange(0, BLOCK_H), tl.program_id(0) % RUNS * BLOCK_C + tl.arange(0, BLOCK_C)
    in_weights = (head[:, None] < HEADS) & (column[None, :] < WIDTH)
    weights = tl.load(centered + head[:, None] * WIDTH + column[None, :], in_weights, other=0.0)
    grad_weights = tl.zeros((BLOCK_C, BLOCK_H), tl.float32)
    tiles = tl.cast(tl.cdiv(pixels, BLOCK_P), tl.int32)
    for tile in tl.range(program, tiles, tl.num_programs(0) // RUNS, num_stages=STAGES):
        first = tl.cast(tile, tl.int64) * BLOCK_P
        real = pixel < tl.minimum(pixels - first, BLOCK_P).to(tl.int32)
        at = pixel[:, None] * WIDTH + column[None, :]
        inside = real[:, None] & (column[None, :] < WIDTH)
        z = tl.load(pair + first * WIDTH + at, inside, other=0.0)
        heads_at = pixel[:, None] * BLOCK_H + head[None, :]
        d = tl.load(by_pixel + first * BLOCK_H + heads_at, real[:, None], other=0.0)
        operand, moved = z.to(d.dtype), z.to(tl.float32)
        if NORM == 2:
            moved -= tl.load(means + first + pixel, real, other=0.0)[:, None]
        if NORM > 0 and not SCALED:
            inverse_deviation = tl.load(inverse_deviations + first + pixel, real, 0.0)[:, None]
            operand = (moved * inverse_deviation).to(d.dtype)
        grad_weights = multiply_now(tl.trans(operand), d, grad_weights, PASSES)
        grad_z = multiply(d, weights, None, PASSES)
        if NORM > 0:
            if not SCALED:
                grad_z *= inverse_deviation
            grad_z -= moved * tl.load(slopes + first + pixel, real, other=0.0)[:, None]
        if bypass is not None:
            grad_z += tl.load(bypass + first * WIDTH + at, inside, other=0.0).to(tl.float32)
        tl.store(grad_pair + first * WIDTH + at, grad_z, inside)
    sums = partial_sums + (program * HEADS + head[:, None]) * WIDTH + column[None, :]
    tl.store(sums, tl.trans(grad_weights), in_weights)

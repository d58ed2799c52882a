"""A consumer's rows are normalised, and stay in its registers while the weights stream by.

The rows come in a run of a ring's `slots`, from row FIRST of each or else TRANSPOSED. That count is
no constant, which would unroll the norm out of the code's cache.
"""

from opsreg._triton import gl, gluon, hopper
from opsreg.kernels.hopper import products, rings
from opsreg.kernels.hopper.products import ROWS


@gluon.jit
def _own_rows(slot, FIRST: gl.constexpr, TRANSPOSED: gl.constexpr):
    return slot.permute((1, 0)) if TRANSPOSED else slot.slice(FIRST, ROWS)


@gluon.jit
def moments(ring, turn, slots, FIRST: gl.constexpr, TRANSPOSED: gl.constexpr = False):
    """The mean and the variance, merged from slot to slot."""
    WIDTH: gl.constexpr = ring.slots.shape[2]
    mean = gl.full([ROWS, 1], 0, gl.float32, products.sums_layout(WIDTH))
    variance = mean
    for n in range(gl.cast(slots, gl.int32)):
        x = _own_rows(rings.wait_until_full(ring, turn + n), FIRST, TRANSPOSED)
        x = x.load(mean.type.layout).to(gl.float32)
        own = gl.sum(x, 1)[:, None] * (1.0 / WIDTH)
        spread = gl.sum((x - own) * (x - own), 1)[:, None] * (1.0 / WIDTH)
        share, shift = 1.0 / gl.cast(n + 1, gl.float32), own - mean
        variance = (1.0 - share) * (variance + share * shift * shift) + share * spread
        mean += share * shift
    return mean, variance


@gluon.jit
def normalize(
    ring, turn, slots, mean, factor, affine, FIRST: gl.constexpr, TRANSPOSED: gl.constexpr = False
):
    """In their slots. `affine` has the weight and the bias, or None for either."""
    WIDTH: gl.constexpr = ring.slots.shape[2]
    for n in range(gl.cast(slots, gl.int32)):
        own = _own_rows(rings.at(ring.slots, turn + n), FIRST, TRANSPOSED)
        normed = (own.load(mean.type.layout) - mean) * factor
        if affine[0] is not None:
            normed *= products.load_columns(affine[0] + n * WIDTH, WIDTH)
        if affine[1] is not None:
            normed += products.load_columns(affine[1] + n * WIDTH, WIDTH)
        own.store(normed.to(own.dtype))


@gluon.jit
def multiply(pieces, ring, turn, TRANSPOSED: gl.constexpr = False):
    """By a slot for each piece. Each slot is released while the next one's product runs."""
    SLOTS: gl.constexpr = len(pieces)
    acc = None
    for n in gl.static_range(SLOTS):
        weights = rings.wait_until_full(ring, turn + n)
        acc = products.start(pieces[n], weights.permute((1, 0)) if TRANSPOSED else weights, acc)
        if n > 0:
            acc = hopper.warpgroup_mma_wait(1, (acc,))
            rings.release(ring, turn + n - 1)
    acc = hopper.warpgroup_mma_wait(0, (acc,) + pieces)[0]
    rings.release(ring, turn + SLOTS - 1)
    return acc

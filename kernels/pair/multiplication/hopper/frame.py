"""What both stages share. A consumer keeps 128 normalised pixels in its registers.

Its products have 64 columns, and each runs beside the arithmetic on the one before. The weights
stay in shared memory if they all fit, and otherwise share the ring of the pixels.

The consumer is two warpgroups in step. Two or three that went their own ways would each have a copy
of the code, and wait a third of their time for the cache of instructions.
"""

from typing import Any, NamedTuple

from opsreg._triton import gl, gluon, hopper
from opsreg.kernels.hopper import items, products, rings
from opsreg.kernels.pair.multiplication.hopper import tiles
from opsreg.kernels.pair.multiplication.hopper.tiles import CHANNELS, PIXELS
from opsreg.kernels.pair.multiplication.pixels import pixel_space

_LEAST_VARIANCE = gl.constexpr(1e-37)
"""With an `eps` of 0 it keeps the padding finite."""


class Form(NamedTuple):
    batch: Any
    n: Any
    eps: Any
    DEPTH: gl.constexpr
    """The width of the products' left factor."""
    NORMALIZES: gl.constexpr
    SLOTS: gl.constexpr
    RESIDENT: gl.constexpr
    EXITS: gl.constexpr
    """These three count the slots of the ring, of the weights that stay, and of the results."""


class Shared(NamedTuple):
    ring: Any
    weights: Any
    """The ring itself, unless they stay."""
    exits: Any
    masks: Any


@gluon.jit
def own_pixels(form):
    """The start, stop and step of the program's first pixels."""
    pixels = pixel_space(form.batch, form.n)[2].to(gl.int32)
    return PIXELS * gl.program_id(0), pixels, PIXELS * gl.num_programs(0)


@gluon.jit
def load(ring, turn, descriptor, pixels, channel):
    """Gives the next turn, as the functions below do too."""
    full = rings.begin_fill(ring, turn, 2 * PIXELS * CHANNELS)
    tiles.move(descriptor, pixels, channel, ring.slots, turn, full)
    return turn + 1


@gluon.jit
def load_factor(form, ring, turn, descriptor, pixels):
    for channel in range(0, form.DEPTH, CHANNELS):
        turn = load(ring, turn, descriptor, pixels, channel)
    return turn


@gluon.jit
def load_weights(form, ring, turn, descriptor, row):
    for column in range(0, form.DEPTH, PIXELS):
        turn = load(ring, turn, descriptor, (column,), row)
    return turn


@gluon.jit
def store(exits, turn, descriptor, pixels, channel):
    """What `leave` has left."""
    rings.wait_until_full(exits, turn)
    tiles.move(descriptor, pixels, channel, exits.slots, turn)
    hopper.tma.store_wait(0)
    rings.release(exits, turn)
    return turn + 1


@gluon.jit
def store_all(exits, turn, descriptor, pixels, WIDTH: gl.constexpr):
    for channel in range(0, WIDTH, CHANNELS):
        turn = store(exits, turn, descriptor, pixels, channel)
    return turn


@gluon.jit
def _slot(ring, turn, PLANES: gl.constexpr):
    """As [pixels, channels]."""
    if PLANES:
        return rings.at(tiles.as_planes(ring.slots), turn).permute((1, 0))
    else:
        return rings.at(ring.slots, turn)


@gluon.jit
def take(ring, turn, COUNT: gl.constexpr, PLANES: gl.constexpr):
    """The tiles of the next slots, which it releases."""
    taken = ()
    for n in gl.static_range(COUNT):
        rings.wait_until_full(ring, turn + n)
        taken += (_slot(ring, turn + n, PLANES).load(products.sums_layout(CHANNELS, 16, PIXELS)),)
    hopper.fence_async_shared()  # As in `rings.take`.
    for n in gl.static_range(COUNT):
        rings.release(ring, turn + n)
    return taken, turn + COUNT


@gluon.jit
def leave(exits, turn, results, PLANES: gl.constexpr):
    """One tile or two, for the storer."""
    results = [x.to(exits.slots.dtype) for x in results]
    for n in gl.static_range(len(results)):
        rings.wait_until_empty(exits, turn + n)
        _slot(exits, turn + n, PLANES).store(results[n])
    hopper.fence_async_shared()
    for n in gl.static_range(len(results)):
        rings.mark_full(exits, turn + n)
    return turn + len(results)


@gluon.jit
def biased(x, bias, first):
    if bias is not None:
        x += products.load_columns(bias + first, CHANNELS, PIXELS)
    return x


@gluon.jit
def _mean(pieces):
    total = gl.sum(pieces[0], 1)
    for n in gl.static_range(1, len(pieces)):
        total += gl.sum(pieces[n], 1)
    return total[:, None] * (1.0 / (CHANNELS * len(pieces)))


@gluon.jit
def _normalized(form, pieces, affine):
    wide = [x.to(gl.float32) for x in pieces]
    mean = _mean(wide)
    wide = [x - mean for x in wide]
    variance = _mean([x * x for x in wide]) + gl.cast(form.eps, gl.float32)
    factor, normed = gl.rsqrt(gl.maximum(variance, _LEAST_VARIANCE)), ()
    for n in gl.static_range(len(wide)):
        y = wide[n] * factor
        if affine[0] is not None:
            y *= products.load_columns(affine[0] + n * CHANNELS, CHANNELS, PIXELS)
        normed += (biased(y, affine[1], n * CHANNELS).to(pieces[0].dtype),)
    return normed


@gluon.jit
def left_factor(form, shared, turn, exit_turn, affine, KEEP: gl.constexpr, PLANES: gl.constexpr):
    """Its pieces, and the next turns."""
    pieces, turn = take(shared.ring, turn, form.DEPTH // CHANNELS, PLANES)
    if form.NORMALIZES:
        pieces = _normalized(form, pieces, affine)
    for n in gl.static_range(len(pieces) if KEEP else 0):
        exit_turn = leave(shared.exits, exit_turn, (pieces[n],), PLANES)
    return [products.as_operand(x, x.dtype, CHANNELS) for x in pieces], turn, exit_turn


@gluon.jit
def start(form, shared, pieces, nth, turn):
    """Starts a tile's `nth` product, whose weights are at `turn` unless they stay."""
    SLOTS: gl.constexpr = (len(pieces) + 1) // 2
    halves, acc = rings.as_boxes(shared.weights.slots, CHANNELS), None
    first = nth * SLOTS if form.RESIDENT else turn
    for n in gl.static_range(0 if form.RESIDENT else SLOTS):
        rings.wait_until_full(shared.weights, first + n)
    for n in gl.static_range(len(pieces)):
        acc = products.start(pieces[n], rings.at(halves, 2 * first + n).permute((1, 0)), acc)
    return acc


@gluon.jit
def finish(form, shared, pieces, acc, turn):
    """The product that was started at `turn`."""
    SLOTS: gl.constexpr = 0 if form.RESIDENT else (len(pieces) + 1) // 2
    # This wait is over, but its branch keeps ptxas from waiting for the product any earlier.
    rings.wait_until_full(shared.weights, 0 if form.RESIDENT else turn)
    acc = hopper.warpgroup_mma_wait(0, (acc,) + pieces)[0]
    for n in gl.static_range(SLOTS):
        rings.release(shared.ring, turn + n)
    return acc


@gluon.jit
def after_weights(form, turn):
    return turn if form.RESIDENT else turn + (form.DEPTH + PIXELS - 1) // PIXELS


@gluon.jit
def _consume(CONSUME: gl.constexpr, form, given, shared):
    for turn in range(form.RESIDENT):
        rings.wait_until_full(shared.weights, turn)
    CONSUME(form, given, shared)


@gluon.jit
def run(
    CONSUME: gl.constexpr, STORE: gl.constexpr, PRODUCE: gl.constexpr, PREPARE: gl.constexpr,
    form, given,
):
    """PREPARE loads the weights that stay, and then the masks."""
    dtype: gl.constexpr = given.source.dtype.element_ty
    ring = rings.new_ring(dtype, form.SLOTS, PIXELS, CHANNELS, 1)
    weights = rings.new_ring(dtype, form.RESIDENT, PIXELS, CHANNELS, 1) if form.RESIDENT else ring
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    masks = rings.ring_of(gl.allocate_shared_memory(gl.float32, [2, PIXELS], LAYOUT), 1)
    shared = Shared(ring, weights, rings.new_ring(dtype, form.EXITS, PIXELS, CHANNELS, 1), masks)
    gl.warp_specialize(
        [
            (_consume, (CONSUME, form, given, shared)),
            (items.call, (STORE, (form, given, shared.exits))),
            (items.call, (PRODUCE, (form, given, shared))),
            (items.call, (PREPARE, (form, given, shared))),
        ],
        worker_num_warps=[1, 1, 1],
        worker_num_regs=[40, 40, 40],
    )

"""What both stages share. Two consumers each keep 64 normalised pixels in their registers.

A slot has two tiles: one for each consumer, or 128 rows of weights. The weights stay if they all
fit. Otherwise they share the ring of the pixels, and the second consumer gets a slot when the first
is done with it. So one's norm and gate overlap the other's products. Each has a warp that stores.

Each consumer has its own copy of the code, and waits up to a fifth of its time for the cache of
instructions. So a third consumer is no faster. Two warpgroups in step share their code, but overlap
little, as a product in registers holds up its warp: at width 384 they take a fifth longer.
There the norms take a tenth of the time, and with every pixel from L2 a stage gains 3%. Nothing is
gained by making the output's sigmoids while its product runs, or in the stage before.
"""

from typing import Any, NamedTuple

from opsreg._triton import gl, gluon, hopper
from opsreg.kernels.hopper import items, products, rings
from opsreg.kernels.pair.multiplication.hopper import tiles
from opsreg.kernels.pair.multiplication.hopper.tiles import SIDE
from opsreg.kernels.pair.multiplication.pixels import pixel_space

BOTH = gl.constexpr(128)
"""The rows of a slot, and the columns of a product."""
LEAST_VARIANCE = gl.constexpr(1e-37)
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
    """These three count the slots of the ring, of the weights that stay, and of each consumer."""


class Shared(NamedTuple):
    """As one warp or one consumer sees it."""

    ring: Any
    weights: Any
    exits: Any
    masks: Any


@gluon.jit
def own_pixels(form):
    """The start, stop and step of the program's first pixels."""
    pixels = pixel_space(form.batch, form.n)[2].to(gl.int32)
    return BOTH * gl.program_id(0), pixels, BOTH * gl.num_programs(0)


@gluon.jit
def load(ring, turn, descriptor, pixels, channel):
    """Both consumers' tiles. Gives the next turn, as the functions below do too."""
    full = rings.begin_fill(ring, turn, 2 * BOTH * SIDE)
    tiles.move(descriptor, pixels, channel, ring.slots, 2 * turn, full, 2)
    return turn + 1


@gluon.jit
def load_factor(form, ring, turn, descriptor, pixels):
    """Every channel of some pixels, or every column of some rows of weights."""
    for channel in range(0, form.DEPTH, SIDE):
        turn = load(ring, turn, descriptor, pixels, channel)
    return turn


@gluon.jit
def store(exits, turn, descriptors, pixels, channels):
    """What `leave` has left."""
    rings.wait_until_full(exits, turn)
    for n in gl.static_range(len(channels)):
        tiles.move(descriptors[n], pixels, channels[n], exits.slots, 2 * turn + n)
    hopper.tma.store_wait(0)
    rings.release(exits, turn)
    return turn + 1


@gluon.jit
def store_all(exits, turn, descriptor, pixels, WIDTH: gl.constexpr):
    for at in range(0, WIDTH, BOTH):
        channels = (at, at + SIDE) if WIDTH > SIDE else (at,)
        turn = store(exits, turn, (descriptor, descriptor), pixels, channels)
    return turn


@gluon.jit
def _half(slots, half, PLANES: gl.constexpr):
    """As [pixels, channels]."""
    tile = rings.at(rings.as_boxes(slots, SIDE), half)
    return tile.permute((1, 0)) if PLANES else tile


@gluon.jit
def take(ring, turn, COUNT: gl.constexpr, PLANES: gl.constexpr, NUMBER: gl.constexpr):
    """The consumer's tiles of the next slots, which it releases."""
    taken = ()
    for n in gl.static_range(COUNT):
        rings.wait_until_full(ring, turn + n)
        own = _half(ring.slots, 2 * (turn + n) + NUMBER, PLANES)
        taken += (own.load(products.sums_layout(SIDE)),)
    hopper.fence_async_shared()  # As in `rings.take`.
    for n in gl.static_range(COUNT):
        rings.release(ring, turn + n)
    return taken, turn + COUNT


@gluon.jit
def leave(exits, turn, results, PLANES: gl.constexpr):
    """One tile or two, for the storer."""
    results = [x.to(exits.slots.dtype) for x in results]
    rings.wait_until_empty(exits, turn)
    for n in gl.static_range(len(results)):
        _half(exits.slots, 2 * turn + n, PLANES).store(results[n])
    hopper.fence_async_shared()
    rings.mark_full(exits, turn)
    return turn + 1


@gluon.jit
def widened(x):
    """In float32. Triton takes three instructions for a pair of bfloat16, and this takes two."""
    if x.dtype == gl.bfloat16:
        return gl.inline_asm_elementwise(
            "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;", "=r,=r,r", [x], dtype=gl.float32,
            is_pure=True, pack=2,
        )
    else:
        return x.to(gl.float32)


@gluon.jit
def _of_columns(pointer):
    column = gl.arange(0, SIDE, gl.SliceLayout(0, products.sums_layout(SIDE)))
    return widened(gl.load(pointer + column))[None, :]


@gluon.jit
def biased(x, bias, first, COUNT: gl.constexpr):
    """A tile past the last of COUNT columns is never stored."""
    if bias is not None:
        x += _of_columns(bias + gl.minimum(first, COUNT - SIDE))
    return x


@gluon.jit
def both_biased(halves, bias, first, COUNT: gl.constexpr):
    return biased(halves[0], bias, first, COUNT), biased(halves[1], bias, first + SIDE, COUNT)


@gluon.jit
def _mean(pieces):
    total = gl.sum(pieces[0], 1)
    for n in gl.static_range(1, len(pieces)):
        total += gl.sum(pieces[n], 1)
    return total[:, None] * (1.0 / (SIDE * len(pieces)))


@gluon.jit
def _normalized(form, pieces, affine):
    """At width 384 the floats fill the registers, and ptxas spills those that `widened` makes."""
    wide = [widened(x) if form.DEPTH < 384 else x.to(gl.float32) for x in pieces]
    mean = _mean(wide)
    wide = [x - mean for x in wide]
    variance = _mean([x * x for x in wide]) + gl.cast(form.eps, gl.float32)
    factor, normed = gl.rsqrt(gl.maximum(variance, LEAST_VARIANCE)), ()
    for n in gl.static_range(len(wide)):
        y = wide[n] * factor
        if affine[0] is not None:
            y *= _of_columns(affine[0] + n * SIDE)
        normed += (biased(y, affine[1], n * SIDE, form.DEPTH).to(pieces[0].dtype),)
    return normed


@gluon.jit
def left_factor(
    form, shared, turn, exit_turn, affine, KEEP: gl.constexpr, PLANES: gl.constexpr,
    NUMBER: gl.constexpr,
):
    """Its pieces, and the next turns."""
    COUNT: gl.constexpr = form.DEPTH // SIDE
    pieces, turn = take(shared.ring, turn, COUNT, PLANES, NUMBER)
    if form.NORMALIZES:
        pieces = _normalized(form, pieces, affine)
    for n in gl.static_range(0, COUNT if KEEP else 0, 2):
        both = pieces[n], pieces[min(n + 1, COUNT - 1)]
        exit_turn = leave(shared.exits, exit_turn, both, PLANES)
    return [products.as_operand(x, x.dtype, BOTH) for x in pieces], turn, exit_turn


@gluon.jit
def multiply(form, shared, pieces, nth, turn):
    """The two halves of a tile's `nth` product, and the next turn."""
    if form.RESIDENT == 0:
        acc = rings.multiply(pieces, shared.ring, turn, True, RUN=2)
        return products.halves(acc), turn + len(pieces)
    else:
        acc = None
        for n in gl.static_range(len(pieces)):
            weights = shared.weights.slots.index(nth * len(pieces) + n)
            acc = products.start(pieces[n], weights.permute((1, 0)), acc)
        return products.halves(hopper.warpgroup_mma_wait(0, (acc,) + pieces)[0]), turn


@gluon.jit
def _consume(CONSUME: gl.constexpr, form, given, shared, NUMBER: gl.constexpr):
    for turn in range(form.RESIDENT):
        rings.wait_until_full(shared.weights, turn)
    CONSUME(form, given, shared, NUMBER)


@gluon.jit
def _store(STORE: gl.constexpr, form, given, exits, NUMBER: gl.constexpr):
    STORE(form, given, exits, NUMBER)


@gluon.jit
def run(
    CONSUME: gl.constexpr, STORE: gl.constexpr, PRODUCE: gl.constexpr, PREPARE: gl.constexpr,
    form, given, masks,
):
    """PREPARE loads the weights that stay, and then fills any ring of `masks`."""
    dtype: gl.constexpr = given.source.dtype.element_ty
    ring = rings.new_ring(dtype, form.SLOTS, BOTH, SIDE, 2 if form.RESIDENT else 1)
    exits = rings.new_ring(dtype, form.EXITS, BOTH, SIDE, 1)
    other_exits = rings.new_ring(dtype, form.EXITS, BOTH, SIDE, 1)
    if form.RESIDENT:
        weights, leading, trailing = rings.new_ring(dtype, form.RESIDENT, BOTH, SIDE, 1), ring, ring
    else:
        weights, passed = ring, rings.new_barriers(form.SLOTS, 1)
        leading = rings.Ring(ring.slots, ring.full, passed)
        trailing = rings.Ring(ring.slots, passed, ring.empty)
    whole, first = Shared(ring, weights, exits, masks), Shared(leading, weights, exits, masks)
    second = Shared(trailing, weights, other_exits, masks)
    gl.warp_specialize(
        [
            (_consume, (CONSUME, form, given, first, gl.constexpr(0))),
            (_consume, (CONSUME, form, given, second, gl.constexpr(1))),
            (_store, (STORE, form, given, exits, gl.constexpr(0))),
            (_store, (STORE, form, given, other_exits, gl.constexpr(1))),
            (items.call, (PRODUCE, (form, given, whole))),
            (items.call, (PREPARE, (form, given, whole))),
        ],
        worker_num_warps=[4, 1, 1, 1, 1],
        worker_num_regs=[232, 40, 40, 40, 40],
    )

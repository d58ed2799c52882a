"""What both stages share. Two consumers each take 64 pixels at a time, and keep them in registers.

A warp for each consumer loads its *tiles*, of 64 pixels by 64 channels. A third loads the weights,
128 rows by 64 to a slot. If all of them fit they stay. Otherwise they stream by, and the second
consumer gets a slot when the first is done with it. So one's gate overlaps the other's products.
"""

from typing import Any, NamedTuple

from opsreg._triton import gl, gluon, hopper
from opsreg.kernels.hopper import items, matrices, normed, products, rings
from opsreg.kernels.hopper.products import ROWS
from opsreg.kernels.pair.multiplication.pixels import coordinates, pixel_space, place_of

SIDE, COLUMNS = gl.constexpr(64), gl.constexpr(128)
"""Of a tile, and of one product."""
_RUN = gl.constexpr(16)
"""This many pixels are always of one line."""


class Form(NamedTuple):
    batch: Any
    n: Any
    eps: Any
    tiles: Any
    """DEPTH, as `hopper.normed` takes it."""
    DEPTH: gl.constexpr
    """The tiles of the operand of the products."""
    NORMALIZES: gl.constexpr
    WEIGHTS: gl.constexpr
    RESIDENT: gl.constexpr
    HELD: gl.constexpr
    EXITS: gl.constexpr
    LAG: gl.constexpr


class Own(NamedTuple):
    """A consumer's shared memory."""

    tiles: Any
    weights: Any
    exits: Any


@gluon.jit
def tiles_of(form, NUMBER: gl.constexpr):
    """The start, stop and step of a consumer's first pixels."""
    pixels = pixel_space(form.batch, form.n)[2].to(gl.int32)
    return (2 * gl.program_id(0) + NUMBER) * ROWS, pixels, 2 * ROWS * gl.num_programs(0)


@gluon.jit
def describe_rows(start, form, WIDTH: gl.constexpr, PADDED: gl.constexpr):
    n = pixel_space(form.batch, form.n)[1 if PADDED else 0]
    line = n.to(gl.int64) * WIDTH
    return hopper.tma.make_tensor_descriptor(
        start, [gl.cast(form.batch, gl.int32), n, n, WIDTH], [n * line, line, WIDTH, 1],
        [1, 1, _RUN, SIDE], gl.NVMMASharedLayout(128, 16, 4),
    )


@gluon.jit
def describe_planes(start, form, CHANNELS: gl.constexpr):
    pixels = pixel_space(form.batch, form.n)[2]
    return hopper.tma.make_tensor_descriptor(
        start, [CHANNELS, pixels.to(gl.int32)], [pixels, 1], [SIDE, ROWS],
        gl.NVMMASharedLayout(128, 16, 2),
    )


@gluon.jit
def describe_weights(start, COUNT: gl.constexpr, form):
    WIDTH: gl.constexpr = form.DEPTH * SIDE
    return matrices.describe_many(start, (1, COUNT, WIDTH), (COUNT * WIDTH, WIDTH), SIDE, SIDE)


@gluon.jit
def pixels_at(form, first):
    """The first pixel, its coordinates, and the length of a line."""
    space = pixel_space(form.batch, form.n)
    entry, i, j = coordinates(space, first.to(gl.int64), 0)
    return first, entry, i, j, space[1]


@gluon.jit
def _move(descriptor, pixels, channel, slots, turn, full):
    """Starts to load a tile for the barrier `full`, or without one to store it."""
    first, entry, i, j, side = pixels
    if len(descriptor.block_shape) == 2:
        _copy(descriptor, (channel, first), rings.at(slots, turn), full)
    else:
        runs = rings.as_boxes(slots, _RUN)
        for n in gl.static_range(ROWS // _RUN):
            _copy(descriptor, (entry, i, j, channel), rings.at(runs, ROWS // _RUN * turn + n), full)
            is_last = j + _RUN == side
            i, j = i + is_last.to(gl.int32), gl.where(is_last, 0, j + _RUN)


@gluon.jit
def _copy(descriptor, corner, slot, full):
    if full is None:
        hopper.tma.async_copy_shared_to_global(descriptor, corner, slot)
    else:
        hopper.tma.async_copy_global_to_shared(descriptor, corner, full, slot)


@gluon.jit
def load(ring, turn, descriptor, pixels, channel):
    """Gives the next turn."""
    full = rings.begin_fill(ring, turn, 2 * ROWS * SIDE)
    _move(descriptor, pixels, channel, ring.slots, turn, full)
    return turn + 1


@gluon.jit
def load_weights(form, ring, turn, upper, top, lower, bottom):
    """Those of one product: the rows from `top` of one matrix, over those from `bottom`."""
    halves = rings.as_boxes(ring.slots, SIDE)
    for k in range(0, form.DEPTH * SIDE, SIDE):
        full = rings.begin_fill(ring, turn, 2 * COLUMNS * SIDE)
        _copy(upper, (0, top, k), rings.at(halves, 2 * turn), full)
        _copy(lower, (0, bottom, k), rings.at(halves, 2 * turn + 1), full)
        turn += 1
    return turn


@gluon.jit
def passes_of_weights(form):
    start, stop, step = tiles_of(form, 0)
    return 1 if form.RESIDENT else gl.cdiv(stop - start, step)


@gluon.jit
def take(own, turn, PLANES: gl.constexpr, LAYOUT: gl.constexpr):
    """A tile as [pixels, channels], after which its slot is released."""
    slot = rings.wait_until_full(own.tiles, turn)
    tile = (slot.permute((1, 0)) if PLANES else slot).load(LAYOUT)
    hopper.fence_async_shared()  # As in `rings.take`.
    rings.release(own.tiles, turn)
    return tile


@gluon.jit
def leave(form, own, descriptor, pixels, channel, tile, SECOND: gl.constexpr = False):
    """The SECOND of two in a row has an exit of its own, if there is room for one."""
    EXIT: gl.constexpr = form.EXITS - 1 if SECOND else 0
    if EXIT == 0:
        hopper.tma.store_wait(0)
    slot = own.exits.index(EXIT)
    (slot.permute((1, 0)) if len(descriptor.block_shape) == 2 else slot).store(tile.to(slot.dtype))
    hopper.fence_async_shared()
    _move(descriptor, pixels, channel, own.exits, EXIT, None)


@gluon.jit
def places(form, first):
    """A column of where the caller's tensors hold a tile's pixels, and one of whether they do."""
    pixel = gl.arange(0, ROWS, gl.SliceLayout(1, products.sums_layout(SIDE)))[:, None]
    return place_of(pixel_space(form.batch, form.n), first.to(gl.int64), pixel)


@gluon.jit
def operand(form, own, turn, affine, kept, pixels, real, PLANES: gl.constexpr):
    """The pieces of the left factor. If `kept` has a descriptor, they are stored there too."""
    if form.NORMALIZES:
        mean, variance = normed.moments(own.tiles, turn, form.tiles, 0, PLANES)
        factor = gl.where(real, gl.rsqrt(variance + gl.cast(form.eps, gl.float32)), 0.0)
        normed.normalize(own.tiles, turn, form.tiles, mean, factor, affine, 0, PLANES)
    if len(kept) > 0:
        hopper.fence_async_shared()
        for n in range(form.DEPTH):
            _move(kept[0], pixels, n * SIDE, own.tiles.slots, turn + n, None)
        hopper.tma.store_wait(0)
    pieces = ()
    for piece in gl.static_range(form.DEPTH):
        pieces += (take(own, turn + piece, PLANES, products.operand_layout(COLUMNS)),)
    return pieces


@gluon.jit
def multiply(form, own, pieces, turn, NUMBER: gl.constexpr):
    """The two halves of a product."""
    if form.RESIDENT:
        acc = None
        for n in gl.static_range(form.DEPTH):
            weights = rings.at(own.weights.slots, turn + n)
            acc = products.start(pieces[n], weights.permute((1, 0)), acc)
        acc = hopper.warpgroup_mma_wait(0, (acc,) + pieces)[0]
    else:
        if NUMBER == 1 and form.LAG > 1:
            rings.wait_until_full(own.weights, turn + form.LAG - 1)
        acc = normed.multiply(pieces, own.weights, turn, True)
    return products.halves(acc)


@gluon.jit
def biased(x, bias, first, COUNT: gl.constexpr):
    if bias is not None:
        x += products.load_columns(bias + gl.minimum(first, COUNT - SIDE), SIDE)
    return x


@gluon.jit
def _consume(CONSUME: gl.constexpr, form, given, own, NUMBER: gl.constexpr):
    if form.RESIDENT:
        for turn in range(form.WEIGHTS):
            rings.wait_until_full(own.weights, turn)
    CONSUME(form, given, own, NUMBER)
    hopper.tma.store_wait(0)


@gluon.jit
def _load_tiles(LOAD: gl.constexpr, form, given, ring, NUMBER: gl.constexpr):
    LOAD(form, given, ring, NUMBER)


@gluon.jit
def _new_own(dtype: gl.constexpr, form, weights):
    tiles = rings.new_ring(dtype, form.HELD, ROWS, SIDE, 1)
    return Own(tiles, weights, rings.new_slots(dtype, form.EXITS, ROWS, SIDE))


@gluon.jit
def run(CONSUME: gl.constexpr, TILES: gl.constexpr, WEIGHTS: gl.constexpr, form, given):
    dtype: gl.constexpr = given.source.dtype.element_ty
    if form.RESIDENT or form.LAG == 0:
        ring = rings.new_ring(dtype, form.WEIGHTS, COLUMNS, SIDE, 2)
        first, second = _new_own(dtype, form, ring), _new_own(dtype, form, ring)
    else:
        ring = rings.new_ring(dtype, form.WEIGHTS, COLUMNS, SIDE, 1)
        passed = rings.new_barriers(form.WEIGHTS, 1)
        first = _new_own(dtype, form, rings.Ring(ring.slots, ring.full, passed))
        second = _new_own(dtype, form, rings.Ring(ring.slots, passed, ring.empty))
    gl.warp_specialize(
        [
            (_consume, (CONSUME, form, given, first, gl.constexpr(0))),
            (_consume, (CONSUME, form, given, second, gl.constexpr(1))),
            (_load_tiles, (TILES, form, given, first.tiles, gl.constexpr(0))),
            (_load_tiles, (TILES, form, given, second.tiles, gl.constexpr(1))),
            (items.call, (WEIGHTS, (form, given, ring))),
        ],
        worker_num_warps=[4, 1, 1, 1],
        worker_num_regs=[232, 40, 40, 40],
    )

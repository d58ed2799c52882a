"""TMA on *tiles* of 64 pixels by 64 channels, in planes, in our rows or in the caller's."""

from opsreg._triton import gl, gluon, hopper
from opsreg.kernels.hopper import matrices, rings
from opsreg.kernels.pair.multiplication.pixels import coordinates, pixel_space

SIDE = gl.constexpr(64)
_RUN = gl.constexpr(16)
"""This many pixels are always of one line."""


@gluon.jit
def describe_planes(start, form, COUNT: gl.constexpr):
    pixels = pixel_space(form.batch, form.n)[2]
    return hopper.tma.make_tensor_descriptor(
        start, [COUNT, pixels.to(gl.int32)], [pixels, 1], [SIDE, SIDE],
        gl.NVMMASharedLayout(128, 16, 2),
    )


@gluon.jit
def describe_matrix(start, rows, WIDTH: gl.constexpr):
    return matrices.describe_many(start, (1, rows, WIDTH), (WIDTH, WIDTH), SIDE, SIDE)


@gluon.jit
def describe_rows(start, form, WIDTH: gl.constexpr, OURS: gl.constexpr):
    n, _, pixels = pixel_space(form.batch, form.n)
    if OURS:
        return describe_matrix(start, pixels, WIDTH)
    else:
        line = n.to(gl.int64) * WIDTH
        return hopper.tma.make_tensor_descriptor(
            start, [gl.cast(form.batch, gl.int32), n, n, WIDTH], [n * line, line, WIDTH, 1],
            [1, 1, _RUN, SIDE], gl.NVMMASharedLayout(128, 16, 4),
        )


@gluon.jit
def pixels_at(form, first):
    """The first pixel, its coordinates, and the length of a line."""
    space = pixel_space(form.batch, form.n)
    entry, i, j = coordinates(space, first.to(gl.int64), 0)
    return first, entry, i, j, space[1]


@gluon.jit
def _copy(descriptor, corner, slot, full):
    if full is None:
        hopper.tma.async_copy_shared_to_global(descriptor, corner, slot)
    else:
        hopper.tma.async_copy_global_to_shared(descriptor, corner, full, slot)


@gluon.jit
def move(descriptor, pixels, channel, slots, half, full=None, TILES: gl.constexpr = 1):
    """Starts to load tiles of consecutive pixels for the barrier `full`, or without one to store
    them. They are in the slots from that `half` of one on.

    A matrix of weights counts as our rows, of which `pixels` has only the first.
    """
    if len(descriptor.block_shape) < 4:
        for n in gl.static_range(TILES):
            at, tile = pixels[0] + n * SIDE, rings.at(rings.as_boxes(slots, SIDE), half + n)
            corner = (channel, at) if len(descriptor.block_shape) == 2 else (0, at, channel)
            _copy(descriptor, corner, tile, full)
    else:
        runs, entry, i, j = rings.as_boxes(slots, _RUN), pixels[1], pixels[2], pixels[3]
        run = half % (2 * slots.shape[0]) * (SIDE // _RUN)
        stop = run + TILES * SIDE // _RUN
        while run < stop:
            _copy(descriptor, (entry, i, j, channel), runs.index(run), full)
            is_last = j + _RUN == pixels[4]
            run, i, j = run + 1, i + is_last.to(gl.int32), gl.where(is_last, 0, j + _RUN)

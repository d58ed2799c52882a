"""TMA on *tiles* of 128 pixels by 64 channels, in planes, in our rows or in the caller's.

Weights are like planes: a tile has 128 columns of 64 of their rows.
"""

from opsreg._triton import gl, gluon, hopper
from opsreg.kernels.hopper import matrices, rings
from opsreg.kernels.pair.multiplication.pixels import coordinates, pixel_space

PIXELS, CHANNELS = gl.constexpr(128), gl.constexpr(64)
_RUN = gl.constexpr(16)
"""This many pixels are always of one line."""


@gluon.jit
def as_planes(slots):
    return slots._reinterpret(slots.dtype, [slots.shape[0], CHANNELS, PIXELS], slots.layout)


@gluon.jit
def describe_weights(start, rows, columns):
    return hopper.tma.make_tensor_descriptor(
        start, [rows, gl.cast(columns, gl.int32)], [gl.cast(columns, gl.int64), 1],
        [CHANNELS, PIXELS], gl.NVMMASharedLayout(128, 16, 2),
    )


@gluon.jit
def describe_planes(start, form, COUNT: gl.constexpr):
    return describe_weights(start, COUNT, pixel_space(form.batch, form.n)[2])


@gluon.jit
def describe_rows(start, form, WIDTH: gl.constexpr, OURS: gl.constexpr):
    n, _, pixels = pixel_space(form.batch, form.n)
    if OURS:
        return matrices.describe_many(start, (1, pixels, WIDTH), (WIDTH, WIDTH), PIXELS, CHANNELS)
    else:
        line = n.to(gl.int64) * WIDTH
        return hopper.tma.make_tensor_descriptor(
            start, [gl.cast(form.batch, gl.int32), n, n, WIDTH], [n * line, line, WIDTH, 1],
            [1, 1, _RUN, CHANNELS], gl.NVMMASharedLayout(128, 16, 4),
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
def move(descriptor, pixels, channel, slots, turn, full=None):
    """Starts to load a tile for the barrier `full`, or without one to store it."""
    if len(descriptor.block_shape) == 2:
        _copy(descriptor, (channel, pixels[0]), rings.at(as_planes(slots), turn), full)
    elif len(descriptor.block_shape) == 3:
        _copy(descriptor, (0, pixels[0], channel), rings.at(slots, turn), full)
    else:
        runs, entry, i, j = rings.as_boxes(slots, _RUN), pixels[1], pixels[2], pixels[3]
        first = turn % slots.shape[0] * (PIXELS // _RUN)
        for n in range(first, first + PIXELS // _RUN):
            _copy(descriptor, (entry, i, j, channel), runs.index(n), full)
            is_last = j + _RUN == pixels[4]
            i, j = i + is_last.to(gl.int32), gl.where(is_last, 0, j + _RUN)

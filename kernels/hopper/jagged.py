"""TMA on jagged rows: a tile reads as zero past its sequence's end, and is not written there.

TMA clips a tile only at the end of an axis. So a descriptor has the rows twice: one axis says where
the tile's own rows end, and a second counts back from there, from its own end. A third takes off
the length of the second, by overflowing 64 bits. The base cannot do that, as it must be mapped.
"""

from opsreg._triton import gl, gluon, hopper
from opsreg.kernels.arithmetic import clamp

_AXIS, _MOST = gl.constexpr(2**30), gl.constexpr(2**31 - 2**16)


@gluon.jit
def describe(
    x, HEADS: gl.constexpr, WIDTH: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr,
    PACK: gl.constexpr = 1,
):
    """Of `x` [rows, HEADS, WIDTH], for tiles of ROWS by COLUMNS of one head after another's."""
    BITS: gl.constexpr = x.start.dtype.element_ty.primitive_bitwidth
    row, head = gl.cast(x.row_stride, gl.int64), gl.cast(x.head_stride, gl.int64)
    return hopper.tma.make_tensor_descriptor(
        x.start, [_MOST, _MOST, HEADS, _AXIS, WIDTH], [2**38 // BITS - row, row, head, row, 1],
        [1, 1, PACK, ROWS // PACK, COLUMNS], gl.NVMMASharedLayout(128, BITS, 5),
    )


@gluon.jit
def corner(descriptor, head, row, count, column=0):
    """Of the tile from `row` on, of which at most `count` rows are the sequence's."""
    count = clamp(count, 0, descriptor.block_shape[3])
    return _AXIS, (row + count).to(gl.int32), head, _AXIS - count, column

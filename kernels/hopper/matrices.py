"""TMA on matrices: a tile reads as zero past the last row, and is not written there."""

from typing import Any, NamedTuple

from torch import Tensor

from opsreg._triton import gl, gluon, hopper
from opsreg.kernels.launch import describable


class Matrix(NamedTuple):
    start: Any
    row_stride: Any


def matrix(x: Tensor | None) -> Matrix | None:
    """Of an input, which is copied if TMA cannot load it."""
    return None if x is None else Matrix(x := describable(x), x.stride(0))


@gluon.jit
def describe(x, rows, COLUMNS: gl.constexpr, slots):
    """For tiles like the `slots`."""
    return hopper.tma.make_tensor_descriptor(
        x.start, [gl.cast(rows, gl.int32), COLUMNS], [gl.cast(x.row_stride, gl.int64), 1],
        [slots.shape[1], slots.shape[2]], slots.layout,
    )


@gluon.jit
def describe_many(start, shape, strides, HEIGHT: gl.constexpr, WIDTH: gl.constexpr):
    """Of a batch of matrices, for tiles of one. `strides` has the batch's and the rows'."""
    return hopper.tma.make_tensor_descriptor(
        start, [gl.cast(n, gl.int32) for n in shape],
        [gl.cast(strides[0], gl.int64), gl.cast(strides[1], gl.int64), 1], [1, HEIGHT, WIDTH],
        gl.NVMMASharedLayout(128, start.dtype.element_ty.primitive_bitwidth, 3),
    )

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
        [slots.shape[1], slots.shape[2]], gl.NVMMASharedLayout(128, 16, 2),
    )

"""Joins two jagged tensors sequence by sequence, and parts them again."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opsreg.declare import op
from opsreg.kernels.jagged import copy
from opsreg.ops.expect import Shapes, at_least
from opsreg.ops.jagged.padding import COPYABLE
from opsreg.ops.jagged.rows import locate, take


@op("opsreg::jagged_concat", jagged={"left_offsets": "left", "right_offsets": "right"})
def jagged_concat(
    left: Tensor, right: Tensor, left_offsets: Tensor, right_offsets: Tensor
) -> Tensor:
    """Each sequence's rows of `left` [L, ...], then its rows of `right` [R, ...], as [L + R, ...].

    The result's offsets are the sum of the two.
    """
    rows = left.shape[0] + right.shape[0]
    sequence, position, owned = locate(left_offsets.long() + right_offsets, rows)
    left_row = left_offsets[sequence] + position
    past_left = left_row - take(left_offsets, sequence + 1, owned)
    right_row = left.shape[0] + right_offsets[sequence] + past_left
    return take(torch.cat([left, right]), torch.where(past_left < 0, left_row, right_row), owned)


@jagged_concat.fake
def _(left: Tensor, right: Tensor, left_offsets: Tensor, right_offsets: Tensor) -> Tensor:
    shapes = Shapes()
    shapes.expect("left", left, "left_rows ...")
    shapes.expect("right", right, "right_rows ...", "left")
    shapes.expect_offsets("left_offsets", left_offsets)
    shapes.expect_offsets("right_offsets", right_offsets)
    return left.new_empty(left.shape[0] + right.shape[0], *left.shape[1:])


jagged_concat.kernel("triton", requires=COPYABLE, backward=copy.concat_backward, replay=True)(
    copy.concat
)


@jagged_concat.samples
def _(make: Any) -> Iterator[Any]:
    yield make(9, 50), make(7, 50), make.offsets(3, 0, 6, 0), make.offsets(2, 4, 1, 0)
    yield make(90, 2, 300), make(8, 2, 300), make.offsets(80, 7, start=1).int(), make.offsets(1, 5)
    yield make.integers(7, 8, 9), make.integers(), make.offsets(1, 2), make.offsets(0, 0)
    yield make(0, 4), make(0, 4), make.offsets(), make.offsets()


@jagged_concat.workloads
def _(make: Any) -> Iterator[Any]:
    for width in (64, 128, 256, 512):
        left, right = (make.random_offsets(2**16 // width, longest) for longest in (1800, 200))
        values = {"left": make(int(left[-1]), width), "right": make(int(right[-1]), width)}
        yield values | {"left_offsets": left, "right_offsets": right}


@op("opsreg::jagged_split", jagged={"left_offsets": (), "right_offsets": ()})
def jagged_split(
    values: Tensor, left_offsets: Tensor, right_offsets: Tensor, left_rows: int
) -> tuple[Tensor, Tensor]:
    """The inverse of `jagged_concat`: [left_rows, ...] and [T - left_rows, ...] from [T, ...]."""
    sequence, position, owned = locate(left_offsets, left_rows)
    left = take(values, left_offsets[sequence] + position + right_offsets[sequence], owned)
    sequence, position, owned = locate(right_offsets, values.shape[0] - left_rows)
    skipped = take(left_offsets, sequence + 1, owned)
    return left, take(values, right_offsets[sequence] + position + skipped, owned)


@jagged_split.fake
def _(
    values: Tensor, left_offsets: Tensor, right_offsets: Tensor, left_rows: int
) -> tuple[Tensor, Tensor]:
    shapes = Shapes()
    shapes.expect("values", values, "tokens ...")
    shapes.expect_offsets("left_offsets", left_offsets)
    shapes.expect_offsets("right_offsets", right_offsets)
    at_least("left_rows", left_rows, 0)
    right_rows = values.shape[0] - left_rows
    at_least("the rows of values less left_rows", right_rows, 0)
    rest = values.shape[1:]
    return values.new_empty(left_rows, *rest), values.new_empty(right_rows, *rest)


@jagged_split.ends
def _(values: Tensor, left_rows: int, **_: Any) -> dict[str, tuple[Any, str]]:
    others = values.shape[0] - left_rows, "the other rows"
    return {"left_offsets": (left_rows, "left_rows"), "right_offsets": others}


jagged_split.kernel("triton", requires=COPYABLE, backward=copy.split_backward, replay=True)(
    copy.split
)


@jagged_split.samples
def _(make: Any) -> Iterator[Any]:
    yield make(16, 50), make.offsets(3, 0, 6, 0), make.offsets(2, 4, 1, 0), 9
    yield make(98, 2, 300), make.offsets(80, 7, start=1).int(), make.offsets(1, 5), 90
    yield make(3, 4), make.offsets(1, 2), make.offsets(0, 0), 3
    yield make(0, 4), make.offsets(), make.offsets(), 0

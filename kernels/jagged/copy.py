"""Padding, concatenation and their inverses. Each output row finds the row that it copies."""

from collections.abc import Sequence

from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import program_range
from opsreg.kernels.jagged.search import locate_rows
from opsreg.kernels.launch import as_matrix, ceil_div, packed
from opsreg.kernels.streaming import Streaming
from opsreg.launching import launch


@triton.jit
def _load_rows(source, stride, rows, row, wanted, column, WIDTH: tl.constexpr):
    wanted &= (row >= 0) & (row < rows)
    mask = wanted[:, None] & (column < WIDTH)[None, :]
    return tl.load(source + row[:, None] * stride + column[None, :], mask, other=0), wanted


@triton.jit
def _store_rows(out, rows, row, column, values, WIDTH: tl.constexpr):
    mask = (row < rows)[:, None] & (column < WIDTH)[None, :]
    tl.store(out + row[:, None] * WIDTH + column[None, :], values, mask)


@triton.jit(do_not_specialize=["source_rows", "rows", "batch", "padded_length"])
def _repack_kernel(
    source, source_offsets, skipped_offsets, out, out_offsets, fill,
    stride, source_rows, rows, batch, padded_length,
    SKIP_OWN: tl.constexpr, WIDTH: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
):
    row = program_range(0, BLOCK_R)
    if out_offsets is None:
        sequence = row // tl.maximum(padded_length, 1)
        position = row - sequence * padded_length
        wanted = row < rows
    else:
        sequence, position, wanted = locate_rows(out_offsets, None, batch, row)

    if source_offsets is None:
        source_row = sequence * padded_length + position
        wanted &= position < padded_length
    else:
        source_row = tl.load(source_offsets + sequence, wanted, other=0) + position
        wanted &= source_row < tl.load(source_offsets + sequence + 1, wanted, other=0)
    if skipped_offsets is not None:
        source_row += tl.load(skipped_offsets + sequence + SKIP_OWN, wanted, other=0)

    for first in range(0, WIDTH, BLOCK_C):
        column = first + tl.arange(0, BLOCK_C)
        values, found = _load_rows(source, stride, source_rows, source_row, wanted, column, WIDTH)
        if fill is not None:
            values = tl.where(found[:, None], values, tl.load(fill))
        _store_rows(out, rows, row, column, values, WIDTH)


@triton.jit(do_not_specialize=["left_rows", "right_rows", "rows", "batch"])
def _concat_kernel(
    left, left_offsets, right, right_offsets, out,
    left_stride, right_stride, left_rows, right_rows, rows, batch,
    WIDTH: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
):
    row = program_range(0, BLOCK_R)
    sequence, position, wanted = locate_rows(left_offsets, right_offsets, batch, row)
    left_row = tl.load(left_offsets + sequence) + position
    past_left = left_row - tl.load(left_offsets + sequence + 1, wanted, other=0)
    right_row = tl.load(right_offsets + sequence) + past_left
    in_left, in_right = wanted & (past_left < 0), wanted & (past_left >= 0)
    for first in range(0, WIDTH, BLOCK_C):
        column = first + tl.arange(0, BLOCK_C)
        a, _ = _load_rows(left, left_stride, left_rows, left_row, in_left, column, WIDTH)
        b, _ = _load_rows(right, right_stride, right_rows, right_row, in_right, column, WIDTH)
        _store_rows(out, rows, row, column, tl.where(in_left[:, None], a, b), WIDTH)


_REPACK = Streaming("jagged_repack", _repack_kernel)
_CONCAT = Streaming("jagged_concat", _concat_kernel)


def _repack(
    source: Tensor,
    source_offsets: Tensor | None,
    out_offsets: Tensor | None,
    leading: Sequence[int],
    *,
    fill: float = 0.0,
    skipped: Tensor | None = None,
    skip_own: bool = False,
) -> Tensor:
    """Copies each sequence to another layout, cut or filled to fit. No offsets means [B, N, ...].

    In the source, the sequences of `skipped` lie between those that are copied: each after its
    namesake, or before it if `skip_own`.
    """
    source_axes = 2 if source_offsets is None else 1
    out = source.new_empty(*leading, *source.shape[source_axes:])
    if out_offsets is None:
        batch, padded_length, rows = leading[0], leading[1], leading[0] * leading[1]
    else:
        batch, rows = out_offsets.shape[0] - 1, leading[0]
        padded_length = source.shape[1] if source_offsets is None else 0
    source = as_matrix(source, source_axes)
    tile = _REPACK.tile(source)
    # As a tensor, the fill is exact in every dtype.
    filler = source.new_full((1,), fill) if fill != 0 else None
    launch(
        _repack_kernel, (ceil_div(rows, tile["BLOCK_R"]),),
        source, packed(source_offsets), packed(skipped), out, packed(out_offsets), filler,
        source.stride(0), source.shape[0], rows, batch, padded_length,
        SKIP_OWN=int(skip_own), **tile,
    )
    return out


def to_padded(values: Tensor, offsets: Tensor, length: int, fill: float = 0.0) -> Tensor:
    return _repack(values, offsets, None, (offsets.shape[0] - 1, length), fill=fill)


def to_padded_backward(grad: Tensor, offsets: Tensor, values_shape: Sequence[int]) -> Tensor:
    return from_padded(grad, offsets, values_shape[0])


def from_padded(padded: Tensor, offsets: Tensor, rows: int) -> Tensor:
    return _repack(padded, None, offsets, (rows,))


def from_padded_backward(grad: Tensor, offsets: Tensor, padded_shape: Sequence[int]) -> Tensor:
    return to_padded(grad, offsets, padded_shape[1])


def concat(left: Tensor, right: Tensor, left_offsets: Tensor, right_offsets: Tensor) -> Tensor:
    rows = left.shape[0] + right.shape[0]
    out = left.new_empty(rows, *left.shape[1:])
    left, right = as_matrix(left), as_matrix(right)
    tile = _CONCAT.tile(left)
    launch(
        _concat_kernel, (ceil_div(rows, tile["BLOCK_R"]),),
        left, packed(left_offsets), right, packed(right_offsets), out,
        left.stride(0), right.stride(0), left.shape[0], right.shape[0], rows,
        left_offsets.shape[0] - 1, **tile,
    )
    return out


def concat_backward(
    grad: Tensor, left_offsets: Tensor, right_offsets: Tensor, left_shape: Sequence[int]
) -> tuple[Tensor, Tensor]:
    return split(grad, left_offsets, right_offsets, left_shape[0])


def split(
    values: Tensor, left_offsets: Tensor, right_offsets: Tensor, left_rows: int
) -> tuple[Tensor, Tensor]:
    right_rows = values.shape[0] - left_rows
    left = _repack(values, left_offsets, left_offsets, (left_rows,), skipped=right_offsets)
    right = _repack(
        values, right_offsets, right_offsets, (right_rows,), skipped=left_offsets, skip_own=True
    )
    return left, right


def split_backward(
    grad_left: Tensor, grad_right: Tensor, left_offsets: Tensor, right_offsets: Tensor
) -> Tensor:
    return concat(grad_left, grad_right, left_offsets, right_offsets)

"""Meta's functions of jagged tensors."""

from typing import Any

import torch
from torch import Tensor

from opsreg import ops
from opsreg.compat.meta.hammer import HammerKernel
from opsreg.errors import ArgumentError
from opsreg.ops.expect import INTEGERS, Shapes, at_least, fails


def concat_2D_jagged(
    max_seq_len: int,
    values_left: Tensor,
    values_right: Tensor,
    max_len_left: int | None = None,
    max_len_right: int | None = None,
    offsets_left: Tensor | None = None,
    offsets_right: Tensor | None = None,
    kernel: HammerKernel = HammerKernel.PYTORCH,
) -> Tensor:
    if offsets_left is None and offsets_right is None:
        length = _dense_length("left", max_len_left)
        batch = values_left.shape[0] // max(length, 1)
    else:
        batch = _batch(offsets_left, offsets_right)
    left = _side("left", offsets_left, max_len_left, batch, values_left, values_left.shape[0])
    right = _side("right", offsets_right, max_len_right, batch, values_left, values_right.shape[0])
    return ops.jagged_concat(values_left, values_right, left, right)


def split_2D_jagged(
    max_seq_len: int,
    values: Tensor,
    total_len_left: int | None = None,
    total_len_right: int | None = None,
    max_len_left: int | None = None,
    max_len_right: int | None = None,
    offsets_left: Tensor | None = None,
    offsets_right: Tensor | None = None,
    kernel: HammerKernel = HammerKernel.PYTORCH,
) -> tuple[Tensor, Tensor]:
    """It reads from the device only if both sides are jagged and neither total is given."""
    batch, rows = _batch(offsets_left, offsets_right), values.shape[0]
    left = _side("left", offsets_left, max_len_left, batch, values)
    right = _side("right", offsets_right, max_len_right, batch, values)
    left_rows: Any
    if offsets_left is None:
        left_rows = batch * _dense_length("left", max_len_left)
    elif offsets_right is None:
        left_rows = rows - batch * _dense_length("right", max_len_right)
    elif total_len_left is not None:
        left_rows = total_len_left
    else:
        left_rows = left[-1].item() if total_len_right is None else rows - total_len_right
    if total_len_right is not None and fails(left_rows + total_len_right == rows):
        raise ArgumentError(
            f"total_len_right is {total_len_right}, but values has {rows} rows, "
            f"of which the left side takes {left_rows}"
        )
    return ops.jagged_split(values, left, right, left_rows)


def concat_2D_jagged_multirow(
    max_seq_len: int,
    values_left: Tensor,
    values_right: Tensor,
    offsets_left: Tensor | None,
    offsets_right: Tensor | None,
    max_len_left: int | None,
    max_len_right: int | None,
    kernel: HammerKernel = HammerKernel.TRITON,
) -> Tensor:
    sides = max_len_left, max_len_right, offsets_left, offsets_right
    return concat_2D_jagged(max_seq_len, values_left, values_right, *sides)


split_2D_jagged_multirow = split_2D_jagged


def hstu_concat_l2_embeddings(
    max_prefix_len: int,
    prefix_x: Tensor,
    prefix_offsets: Tensor,
    max_l2_len: int,
    l2_x: Tensor,
    l2_offsets: Tensor,
    contextual_seq_len: int,
    kernel: HammerKernel = HammerKernel.PYTORCH,
) -> Tensor:
    """Each sequence's contextual rows of `l2_x`, then its prefix, and then the rest of `l2_x`."""
    halves = _parted_after_context(prefix_offsets, l2_offsets, contextual_seq_len)
    return ops.jagged_concat(prefix_x, l2_x, *halves)


def hstu_split_l2_embeddings(
    max_seq_len: int,
    x: Tensor,
    prefix_offsets: Tensor,
    l2_offsets: Tensor,
    contextual_seq_len: int,
    kernel: HammerKernel = HammerKernel.PYTORCH,
) -> tuple[Tensor, Tensor]:
    """The inverse of `hstu_concat_l2_embeddings`. It reads the prefixes' total from the device."""
    halves = _parted_after_context(prefix_offsets, l2_offsets, contextual_seq_len)
    prefix_rows: Any = prefix_offsets[-1].item()
    return ops.jagged_split(x, *halves, prefix_rows)


def _parted_after_context(prefix: Tensor, l2: Tensor, context: int) -> tuple[Tensor, Tensor]:
    """The offsets of twice as many sequences. The first of each two has only the context."""
    shapes = Shapes()
    shapes.expect_offsets("prefix_offsets", prefix)
    shapes.expect_offsets("l2_offsets", l2)
    at_least("contextual_seq_len", context, 0)
    parted = torch.minimum(l2[:-1] + context, l2[1:])
    both = (prefix, prefix[:-1]), (l2, parted)
    left, right = (torch.cat([x[:1], torch.stack([y, x[1:]], 1).flatten()]) for x, y in both)
    return left, right


def jagged_dense_bmm_broadcast_add(
    max_seq_len: int,
    seq_offsets: Tensor,
    jagged: Tensor,
    dense: Tensor,
    bias: Tensor,
    kernel: HammerKernel = HammerKernel.PYTORCH,
) -> Tensor:
    return ops.jagged_bmm(jagged, seq_offsets, dense, bias, max_len=max_seq_len)


def even_shares(name: str, values: Tensor, offsets: Tensor) -> tuple[int, Tensor]:
    """How many rows of `values` each sequence in `offsets` gets, and those rows' offsets."""
    batch, rows = _batch(offsets, None), values.shape[0]
    share = rows // batch if batch > 0 else 0
    if fails(share * batch == rows):
        raise ArgumentError(f"{name} has {rows} rows, but needs equally many for {batch} sequences")
    return share, torch.arange(batch + 1, device=values.device) * share


def _batch(left: Tensor | None, right: Tensor | None) -> int:
    offsets = right if left is None else left
    if offsets is None:
        raise ArgumentError("offsets_left and offsets_right are both None, but one is needed")
    Shapes().expect("offsets", offsets, "entries", INTEGERS)
    return offsets.shape[0] - 1


def _dense_length(side: str, max_len: int | None) -> int:
    if max_len is None:
        raise ArgumentError(f"offsets_{side} and max_len_{side} are both None, but one is needed")
    return max_len


def _side(
    side: str,
    offsets: Tensor | None,
    max_len: int | None,
    batch: int,
    like: Tensor,
    rows: int | None = None,
) -> Tensor:
    """The side's offsets. Without them, every sequence has `max_len` rows."""
    if offsets is not None:
        return offsets
    length = _dense_length(side, max_len)
    if rows is not None and fails(rows == batch * length):
        raise ArgumentError(
            f"values_{side} has {rows} rows, but needs {batch} times max_len_{side}, {length}"
        )
    return torch.arange(batch + 1, device=like.device) * length

"""Row arithmetic for references. Nothing here reads a value on the host."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opsreg import _torch


def locate(offsets: Tensor, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's sequence, its position there, and whether any sequence owns it. Each is [rows]."""
    return locate_rows(offsets, torch.arange(rows, device=offsets.device))


def locate_rows(offsets: Tensor, row: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    offsets = offsets.long().contiguous()
    sequence = torch.searchsorted(offsets, row, right=True) - 1
    owned = (sequence >= 0) & (sequence < offsets.shape[0] - 1)
    sequence = sequence.clamp(min=0)
    return sequence, row - offsets[sequence], owned


def take(values: Tensor, row: Tensor, wanted: Tensor, fill: float = 0) -> Tensor:
    """`values[row]` where that is wanted and exists, and `fill` elsewhere."""
    rows = values.shape[0]
    extended = torch.cat([values, values.new_full((1, *values.shape[1:]), fill)])
    row = torch.where(wanted & (row >= 0) & (row < rows), row, rows)
    return extended.index_select(0, row.flatten()).unflatten(0, row.shape)


def room_for(longest: Any) -> Any:
    """A length to pad to. If it comes from data, the compiler could not tell whether it is 1."""
    is_unknown = isinstance(longest, torch.SymInt) and _torch.example_value(longest) is None
    return torch.sym_max(longest, 2) if is_unknown else longest


def pad(values: Tensor, offsets: Tensor, length: int, fill: float = 0) -> Tensor:
    """[T, ...] to [B, length, ...]."""
    row = offsets[:-1, None] + torch.arange(length, device=offsets.device)
    return take(values, row, row < offsets[1:, None], fill)


def unpad(padded: Tensor, offsets: Tensor, rows: int) -> Tensor:
    """[B, N, ...] to [rows, ...]. Positions past N are zero."""
    sequence, position, owned = locate(offsets, rows)
    length = padded.shape[1]
    return take(padded.flatten(0, 1), sequence * length + position, owned & (position < length))


def spoil(values: Tensor, offsets: Tensor, fits: Tensor) -> Tensor:
    """NaN in each sequence that did not fit its padding, since traced code cannot raise."""
    sequence, _, owned = locate(offsets, values.shape[0])
    spoiled = take(~fits, sequence, owned)
    return values.masked_fill(spoiled.view(-1, *[1] * (values.ndim - 1)), torch.nan)


@dataclass(frozen=True)
class Tiling:
    """Rows dealt into tiles of one sequence each, with no `max_len`."""

    sequence: Tensor
    """Of each tile."""
    position: Tensor
    """In its sequence, of each [tile, place]."""
    row: Tensor
    """Of each [tile, place], or -1."""
    place: Tensor
    """Of each row among all places, or -1."""

    @classmethod
    def of(cls, offsets: Tensor, rows: int) -> "Tiling":
        """In twice the rows' room."""
        offsets, batch = offsets.long(), offsets.shape[0] - 1
        # The rows then fill at most `batch` whole tiles. The maximum spares tracing the question
        # whether it is 1, and hides a sum that torch 2.11's Inductor trips on for a GPU.
        size: Any = torch.sym_max(rows // (batch + 1) + 1, 2)
        counts = (offsets.diff() + size - 1) // size
        firsts = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
        sequence, nth, used = locate(firsts, 2 * batch)
        sequence = sequence.where(used, 0)
        position = nth[:, None] * size + torch.arange(size, device=offsets.device)
        row = offsets[sequence, None] + position
        row = row.where(used[:, None] & (row < offsets[sequence + 1, None]), -1)
        owner, within, owned = locate(offsets, rows)
        return cls(sequence, position, row, (firsts[owner] * size + within).where(owned, -1))

    def pad(self, values: Tensor) -> Tensor:
        return take(values, self.row, self.row >= 0)

    def unpad(self, tiles: Tensor) -> Tensor:
        return take(tiles.flatten(0, 1), self.place, self.place >= 0)

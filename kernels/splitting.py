"""Splits each tile's keys among several programs, where the tiles alone leave the card idle.

Each program then stores a float32 part of its rows, and a second kernel joins the parts.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import clamp, nans
from opsreg.kernels.jagged.spoil import Limited, are_bad, limits_of, spoil
from opsreg.kernels.launch import ceil_div, multiprocessors, power_of_two
from opsreg.launching import grouped, launch

FEWEST_KEYS, _MOST = 256, 128
_BLOCK_SPLITS = tl.constexpr(_MOST)


class Splits(NamedTuple):
    programs: Any
    """For each tile. One alone writes the result itself."""
    parts: Any
    """[tokens, heads, programs, width]"""
    log_sums: Any
    """[tokens, heads, programs] of a softmax, or None where the parts simply add up."""


UNSPLIT = Splits(1, None, None)


def split_keys(
    out: Tensor, tiles: Any, keys: Any, programs_per_sm: int, softmax: bool, most: int = _MOST
) -> Splits:
    """For `out` [tokens, heads, width], with work in about this many `tiles` of this many `keys`.

    Any number of programs gives the right result, so both may be guesses.
    """
    spare = multiprocessors(out.device) * programs_per_sm // torch.sym_max(tiles, 1)
    programs = torch.sym_min(spare, ceil_div(keys, FEWEST_KEYS))
    programs = torch.sym_max(torch.sym_min(programs, most), 1)

    def buffer(width: int) -> Tensor:
        """Never empty, so that tracing need not ask whether it is."""
        return out.new_empty(_rows(out, programs) * programs * width + 4, dtype=torch.float32)

    return Splits(programs, buffer(int(out.shape[2])), buffer(1) if softmax else None)


def _rows(out: Tensor, programs: Any) -> Any:
    """How many rows have parts to join: all, or none."""
    return out.shape[0] * out.shape[1] * torch.sym_min(programs - 1, 1)


@triton.jit
def share_of(begin, end, split, programs, FEWEST: tl.constexpr):
    """Which of the steps from `begin` to `end` are this program's."""
    share = tl.maximum(tl.cdiv(end - begin, programs), FEWEST)
    begin += split * share
    return begin, clamp(end, begin, begin + share)


@grouped
@triton.jit(do_not_specialize=["splits", "limited"])
def _join_kernel(
    splits, out, limited, WIDTH: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_V: tl.constexpr
):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_V)
    count, sums = splits.programs, tl.zeros((BLOCK_S, BLOCK_V), tl.float32)
    if splits.log_sums is not None:
        log_sums, every = splits.log_sums + row * count, tl.arange(0, _BLOCK_SPLITS)
        logs = tl.load(log_sums + every, every < count, other=-float("inf"))
    is_bad = are_bad(limited, _BLOCK_SPLITS) if len(limited) > 0 else False
    if splits.log_sums is not None:
        row_max = tl.maximum(tl.max(logs), -3e38)
        row_sum = tl.sum(tl.exp2(logs - row_max))
    for first in range(0, count, BLOCK_S):
        split = first + tl.arange(0, BLOCK_S)[:, None]
        stored, weight = split < count, 1.0
        if splits.log_sums is not None:
            log = tl.load(log_sums + split, stored, other=-float("inf"))
            stored, weight = log != -float("inf"), tl.exp2(log - row_max)
        at = splits.parts + (row * count + split) * WIDTH + column[None, :]
        sums += tl.load(at, stored & (column < WIDTH)[None, :], other=0.0) * weight
    acc = tl.sum(sums, 0)
    if splits.log_sums is not None:
        acc /= tl.where(row_sum == 0, 1.0, row_sum)
    tl.store(out + row * WIDTH + column, tl.where(is_bad, nans((BLOCK_V,)), acc), column < WIDTH)


def join(splits: Splits, out: Tensor, limited: Limited = ()) -> Tensor:
    """It also spoils `out` if any offsets are bad, in one launch whether there are parts or not."""
    width = int(out.shape[2])
    launch(
        _join_kernel, (_rows(out, splits.programs),), splits, out, limits_of(limited),
        WIDTH=width, BLOCK_S=16 if width <= 128 else 8, BLOCK_V=power_of_two(width, 16),
        num_warps=1 if width <= 256 else 2, ahead=[{}],
    )
    spoil([out], limited, 2 - torch.sym_min(splits.programs, 2))
    return out

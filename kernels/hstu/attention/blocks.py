"""The eager CPU route: the formula on one block of one sequence at a time, with no padding."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from opsreg.kernels.hstu.attention.problem import Problem

_SCORES_PER_BLOCK = 2**22
_LONGEST_KEPT = 128
"""The scores of longer sequences are computed again in the backward."""


class Block(NamedTuple):
    """M queries and N keys of each of B sequences."""

    q: Tensor  # [B, M, H, A]
    k: Tensor  # [B, N, H, A]
    v: Tensor  # [B, N, H, V]
    positions: Tensor  # [B, M], of the queries
    key_positions: Tensor  # [B, N] or [N]
    lengths: Tensor  # [B]
    sequences: slice | Tensor  # which of the batch these are
    q_times: Tensor | None  # [B, M]
    k_times: Tensor | None  # [B, N]


def forward(p: Problem, attend: Callable[[Problem, Block], Tensor]) -> Tensor:
    """The unscaled sums that `attend` gives for each block, joined as [T, H, V]."""
    q_sizes, k_sizes = _sizes(p.q_offsets, p.q), _sizes(p.offsets, p.k)
    qs, q_times = _split(p.q, q_sizes), _split(p.q_times, q_sizes)
    ks, vs, k_times = _split(p.k, k_sizes), _split(p.v, k_sizes), _split(p.timestamps, k_sizes)
    heads, width = p.v.shape[1:]

    def block(s: int, rows: slice) -> Tensor:
        length, q_time, k_time = k_sizes[s], q_times[s], k_times[s]
        positions = torch.arange(length - q_sizes[s], length)[None, rows]
        context = p.context + (0 if p.context_lengths is None else p.context_lengths[s - 1])
        seen = slice(length if positions[0, 0] < context else int(positions[0, -1]) + 1)
        return attend(p, Block(
            qs[s][:, rows], ks[s][:, seen], vs[s][:, seen], positions, torch.arange(seen.stop),
            torch.tensor([length]), slice(s - 1, s), None if q_time is None else q_time[:, rows],
            None if k_time is None else k_time[:, seen],
        ))[0]

    def sequence(s: int) -> list[Tensor]:
        step = max(_SCORES_PER_BLOCK // max(heads * k_sizes[s], 1), 1)
        recompute = k_sizes[s] > _LONGEST_KEPT and torch.is_grad_enabled()
        run = functools.partial(checkpoint, block, use_reentrant=False) if recompute else block
        # The largest block goes first, so that the others fit in the memory that it frees.
        firsts = reversed(range(0, q_sizes[s], step))
        return [run(s, slice(first, first + step)) for first in firsts][::-1]

    before, after = (p.v.new_zeros(q_sizes[end], heads, width) for end in (0, -1))
    return torch.cat([before, *(x for s in range(1, len(q_sizes) - 1) for x in sequence(s)), after])


def _sizes(offsets: Tensor, values: Tensor) -> list[int]:
    """The rows before the first sequence, in each sequence, and after the last."""
    rows = values.shape[0]
    ends = offsets.long().clamp(0, rows).cummax(0).values
    return ends.diff(prepend=ends.new_zeros(1), append=ends.new_full((1,), rows)).tolist()


def _split(x: Tensor | None, sizes: list[int]) -> list[Any]:
    return [None] * len(sizes) if x is None else list(x[None].split(sizes, dim=1))

"""The eager CPU route: the formula on one block of one sequence at a time, with no padding."""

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
    """M queries and all N keys of each of B sequences."""

    q: Tensor  # [B, M, H, A]
    k: Tensor  # [B, N, H, A]
    v: Tensor  # [B, N, H, V]
    positions: Tensor  # [B, M], of the queries
    lengths: Tensor  # [B]
    sequences: slice  # which of the batch these are
    q_times: Tensor | None  # [B, M]
    k_times: Tensor | None  # [B, N]


def forward(p: Problem, attend: Callable[[Problem, Block], Tensor]) -> Tensor:
    """The unscaled sums that `attend` gives for each block, joined as [T, H, V]."""
    q_sizes, k_sizes = _sizes(p.q_offsets, p.q), _sizes(p.offsets, p.k)
    qs, q_times = _split(p.q, q_sizes), _split(p.q_times, q_sizes)
    ks, vs, k_times = _split(p.k, k_sizes), _split(p.v, k_sizes), _split(p.timestamps, k_sizes)
    heads, width = p.v.shape[1:]

    def block(s: int, rows: slice) -> Tensor:
        length, times = k_sizes[s], q_times[s]
        positions = torch.arange(length - q_sizes[s], length)[None, rows]
        return attend(p, Block(
            qs[s][:, rows], ks[s], vs[s], positions, torch.tensor([length]), slice(s - 1, s),
            None if times is None else times[:, rows], k_times[s],
        ))[0]  # fmt: skip

    out = [p.v.new_zeros(q_sizes[0], heads, width)]
    for s in range(1, len(q_sizes) - 1):
        step = max(_SCORES_PER_BLOCK // max(heads * k_sizes[s], 1), 1)
        recompute = k_sizes[s] > _LONGEST_KEPT and torch.is_grad_enabled()
        for first in range(0, q_sizes[s], step):
            rows = slice(first, first + step)
            out += [
                checkpoint(block, s, rows, use_reentrant=False) if recompute else block(s, rows)
            ]
    return torch.cat([*out, p.v.new_zeros(q_sizes[-1], heads, width)])


def _sizes(offsets: Tensor, values: Tensor) -> list[int]:
    """The rows before the first sequence, in each sequence, and after the last."""
    rows = values.shape[0]
    ends = offsets.long().clamp(0, rows).cummax(0).values
    return ends.diff(prepend=ends.new_zeros(1), append=ends.new_full((1,), rows)).tolist()


def _split(x: Tensor | None, sizes: list[int]) -> list[Any]:
    return [None] * len(sizes) if x is None else list(x[None].split(sizes, dim=1))

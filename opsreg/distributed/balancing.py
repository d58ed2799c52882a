"""Gives every rank equally many samples and about equal work."""

import heapq
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
import torch.distributed as dist
from torch import Tensor

from opsreg.distributed.exchange import Exchange, Group, gathered, rank_and_size, summed
from opsreg.errors import ArgumentError
from opsreg.nn import HSTUConfig
from opsreg.nn.inputs import check_lengths
from opsreg.ops.expect import INTEGERS, Shapes, at_least
from opsreg.ops.hstu.output import gated_parts

_SWAPS_PER_RANK = 16

_Bin = tuple[float, tuple[int, ...]]
"""Its total and its samples."""


def hstu_flops(config: HSTUConfig, tokens: Tensor) -> Tensor:
    """One layer's forward FLOPs for sequences of so many tokens: a cost for `balance`."""
    c, tokens = config, tokens.double()
    hv, head = c.heads * c.v_width, c.heads * (c.qk_width + c.v_width)
    weights = c.width * (2 * head + gated_parts(c.concat_u, c.concat_attention) * hv)
    hidden = (tokens - c.window).clamp(min=0) if c.window else 0
    return 2 * weights * tokens + head * (tokens**2 - hidden**2)


def partition(
    costs: Sequence[float] | Tensor, ranks: int, *, refine: bool = False
) -> list[list[int]]:
    """Each rank's samples, heaviest rank first, by Karmarkar and Karp's differencing.

    Where the samples do not divide evenly, some ranks get one fewer. `refine` then swaps samples
    between the heaviest rank and the lightest, which pays where a few samples dwarf the rest.
    """
    at_least("ranks", ranks, 1)
    values = costs.tolist() if isinstance(costs, Tensor) else list(costs)
    for n, cost in enumerate(values):
        if not (isinstance(cost, int | float) and math.isfinite(cost) and cost >= 0):
            raise ArgumentError(f"costs[{n}] is {cost!r}, but must be a finite number from 0 up")
    padding = [0] * (-len(values) % ranks)
    padded = sorted((cost, (n,)) for n, cost in enumerate(padding + values, -len(padding)))

    def solution(bins: Sequence[_Bin]) -> tuple[Any, ...]:
        """In a form that sorts the widest spread first, and of equals the heaviest."""
        bins = sorted(bins, reverse=True)
        return (
            bins[-1][0] - bins[0][0],
            -bins[0][0],
            -len(bins[0][1]),
            [-n for n in bins[0][1]],
            bins,
        )

    heap = [solution(padded[n : n + ranks]) for n in range(0, len(padded), ranks)]
    heapq.heapify(heap)
    while len(heap) > 1:
        pairs = zip(heapq.heappop(heap)[-1], heapq.heappop(heap)[-1][::-1], strict=True)
        heapq.heappush(heap, solution([(a[0] + b[0], a[1] + b[1]) for a, b in pairs]))
    bins = heap[0][-1] if heap else [(0, ())] * ranks
    parts = [[n for n in samples if n >= 0] for _, samples in bins]
    return list(map(sorted, _refined(parts, values) if refine else parts))


def _refined(parts: list[list[int]], costs: list[float]) -> list[list[int]]:
    cost, totals = numpy.array(costs, float), [sum(costs[n] for n in part) for part in parts]
    for _ in range(_SWAPS_PER_RANK * len(parts)):
        heavy, light = int(numpy.argmax(totals)), int(numpy.argmin(totals))
        if not parts[light]:
            break
        parts[light].sort(key=costs.__getitem__)
        gap, given, taken = totals[heavy] - totals[light], cost[parts[heavy]], cost[parts[light]]
        # The best swap moves half of the gap.
        nearest = (numpy.searchsorted(taken, given - gap / 2) - [[0], [1]]).clip(0, len(taken) - 1)
        misses = abs(given - taken[nearest] - gap / 2)
        side, a = numpy.unravel_index(misses.argmin(), misses.shape)
        if misses[side, a] >= gap / 2:
            break
        b = nearest[side, a]
        parts[heavy][a], parts[light][b] = parts[light][b], parts[heavy][a]
        totals[heavy] -= given[a] - taken[b]
        totals[light] += given[a] - taken[b]
    return sorted(parts, key=lambda part: -cost[part].sum())


def balance(costs: Tensor, group: Group = None, *, refine: bool = False) -> Callable[..., Tensor]:
    """From the cost of each of this rank's samples, a function that moves the batch's tensors.

    `move(x)` takes a row for each sample, and `move(values, lengths)` a jagged tensor with the
    lengths from before the move. Every rank must make the same calls. No gradient flows through.
    """
    Shapes().expect("costs", costs, "samples")
    owners = _owners(costs, group, refine) if dist.is_initialized() else None
    by_sample = None if owners is None else Exchange(owners, group)

    def move(x: Tensor, lengths: Tensor | None = None) -> Tensor:
        shapes = Shapes()
        shapes.expect("costs", costs, "samples")
        shapes.expect("x", x, "samples ..." if lengths is None else "rows ...")
        shapes.expect("lengths", lengths, "samples", INTEGERS)
        if lengths is not None:
            check_lengths("lengths", lengths, "x", x)
        if owners is None or by_sample is None:
            return x.detach()
        if lengths is None:
            return by_sample.send(x.detach()).to(x.device)
        by_row = Exchange(owners.to(lengths.device).repeat_interleave(lengths), group)
        return by_row.send(x.detach()).to(x.device)

    return move


def _owners(costs: Tensor, group: Group, refine: bool) -> Tensor:
    rank, ranks = rank_and_size(group)
    counts = gathered(costs.new_tensor(len(costs), dtype=torch.int64), group).tolist()
    padded = torch.nn.functional.pad(costs.detach().double(), (0, max(counts) - len(costs)))
    every = [
        x for row, n in zip(gathered(padded, group).tolist(), counts, strict=True) for x in row[:n]
    ]
    owners = torch.empty(len(every), dtype=torch.int64)
    for owner, samples in enumerate(partition(every, ranks, refine=refine)):
        owners[samples] = owner
    return owners.split(counts)[rank]


def global_mean(losses: Tensor, group: Group = None) -> Tensor:
    """The mean of every rank's `losses`, however many each has, be it none.

    Its gradient is this rank's share times the world size, since DDP, FSDP2 and sharded tables
    average over the ranks. The mean of none at all is 0.
    """
    own = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    sums = torch.stack(
        [own.detach().double(), own.new_full((), losses.numel(), dtype=torch.float64)]
    )
    total, count = summed(sums, group) if dist.is_initialized() else sums
    count = count.clamp(min=1)
    share = own * (rank_and_size(group)[1] / count).to(own.dtype)
    return (total / count).to(own.dtype) + (share - share.detach())

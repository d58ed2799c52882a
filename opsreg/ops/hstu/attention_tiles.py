"""The compiled CPU route, whose memory follows the tokens and whose time follows the scores.

Queries and keys are dealt into tiles. A loop inside the graph goes through the pairs of tiles that
can meet, as many at a time as there are tiles. The backward makes the scores again.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opsreg._torch.looping import repeat
from opsreg.kernels.hstu.attention.blocks import Block
from opsreg.kernels.hstu.attention.problem import Problem
from opsreg.kernels.launch import ceil_div, hint
from opsreg.ops.hstu import attention_formula as formula
from opsreg.ops.jagged.rows import Tiling, locate, locate_rows
from opsreg.ops.ranges import widened
from opsreg.registry.requirements import Requirement, on_cpu
from opsreg.registry.symbolic import decide

Sums = dict[str, Tensor]

_SHORT = 256
"""Up to this `max_len` padding costs little memory, and is quicker than the loop."""
_READ_IN_LOOP = ("position_bias", "time_bias", "context", "window", "full_tail", "target_group")


REQUIRES = [
    on_cpu(),
    Requirement(
        lambda call: (
            not on_cpu().holds(call) or decide(call["max_len"] <= _SHORT, call.mode) != "yes"
        ),
        f"padding is faster where max_len is at most {_SHORT}",
        advisory=True,
    ),
]


@dataclass(frozen=True)
class _Tiles(Tiling):
    """Of the queries or of the keys. The last tile is spare, and spare ones are of sequence B."""

    firsts: Tensor  # [B + 1], the number of each sequence's first
    counts: Tensor  # [B + 1], of each sequence's rows, and then 0

    @classmethod
    def of_size(cls, offsets: Tensor, rows: int, size: int) -> "_Tiles":
        offsets, batch = offsets.long().clamp(0, rows), offsets.shape[0] - 1
        counts = offsets.diff(append=offsets[-1:]).clamp(min=0)
        firsts = (tiles := ceil_div(counts, size)).cumsum(0) - tiles
        # The maximum hides a sum, by which export could not tell that its multiples divide.
        room: Any = torch.sym_max(rows // size + batch + 1, 2)
        sequence, nth, _ = locate(firsts, room)
        position = nth[:, None] * size + torch.arange(size, device=offsets.device)
        row = (offsets[sequence, None] + position).where(position < counts[sequence, None], -1)
        owner, within, owned = locate(offsets, rows)
        place = (firsts[owner] * size + within).where(owned, -1)
        return cls(sequence, position, row, place, firsts, counts)


def forward(**arguments: Any) -> Tensor:
    p = Problem(**arguments)

    def add(p: Problem, block: Block, tiles: Any, sums: Sums, _: Any) -> Sums:
        return {"out": _added(sums["out"], tiles[0], formula.attend(p, block))}

    queries, keys = _tiles(p)
    zeros = widened(p.v).new_zeros(*queries.row.shape, *p.v.shape[1:])
    sums = _over_pairs(p, queries, keys, add, {"out": zeros})
    return formula.scaled(p, queries.unpad(sums["out"]))


def backward(grad: Tensor, needs_grad: tuple[str, ...], **arguments: Any) -> Sums:
    p = Problem(**arguments)

    def add(p: Problem, block: Block, tiles: Any, sums: Sums, given: Any) -> Sums:
        q_tile, k_tile = tiles
        grad, factor = (x[q_tile].transpose(1, 2) for x in given)
        q, k, v = (x.transpose(1, 2) for x in (block.q, block.k, block.v))
        scores, seen = formula.scores_of(p, block), formula.allowed(p, block)[:, None]
        weights, d_weights, gate = F.silu(scores).where(seen, 0), grad @ v.mT, scores.sigmoid()
        d_scores = (factor * d_weights * gate * (1 + scores * (1 - gate))).where(seen, 0)
        parts = {
            "q": (q_tile, lambda: d_scores @ k),
            "k": (k_tile, lambda: d_scores.mT @ q),
            "v": (k_tile, lambda: (factor * weights).mT @ grad),
            "scale": (q_tile, lambda: (weights * d_weights).sum(3, keepdim=True)),
        }
        indices = formula.bias_indices(p, block)
        return {
            name: _added(x, parts[name][0], parts[name][1]().transpose(1, 2))
            if name in parts
            else x.index_add(0, indices[name].flatten(), d_scores.sum(1).flatten().to(x.dtype))
            for name, x in sums.items()
        }

    queries, keys = _tiles(p)
    grad = widened(grad)
    factor = grad.new_ones(grad.shape[0]) if p.scale is None else p.scale.expand(grad.shape[0])
    factor = factor.to(grad.dtype)[:, None, None] / p.divisor
    sides = {"q": queries, "k": keys, "v": keys, "scale": queries}

    def zeros(name: str) -> Tensor:
        if name not in sides:  # An entry of a table sums very many terms.
            return grad.new_zeros(getattr(p, name).shape, dtype=torch.float64)
        row = (grad.shape[1], 1) if name == "scale" else getattr(p, name).shape[1:]
        return grad.new_zeros(*sides[name].row.shape, *row)

    given = queries.pad(grad), queries.pad(factor)
    sums = _over_pairs(p, queries, keys, add, {name: zeros(name) for name in needs_grad}, given)
    grads = {name: sides[name].unpad(x) if name in sides else x for name, x in sums.items()}
    if "q" in grads:
        grads["q"] = p.alpha * grads["q"]
    if p.scale is not None and "scale" in grads:
        grads["scale"] = grads["scale"].sum((1, 2) if p.scale.ndim else (0, 1, 2)) / p.divisor
    return {name: x.to(getattr(p, name).dtype) for name, x in grads.items()}


def _tiles(p: Problem) -> tuple[_Tiles, _Tiles]:
    """Larger tiles copy wide heads less often, and smaller ones pad short sequences less."""
    size = 32 if hint(p.q.shape[2]) + hint(p.v.shape[2]) <= 128 else 64
    keys = _Tiles.of_size(p.offsets, p.k.shape[0], size)
    if p.query_offsets is None:
        return keys, keys
    if isinstance(p.max_queries, int):
        size = max(min(size, p.max_queries), 2)
    return _Tiles.of_size(p.query_offsets, p.q.shape[0], size), keys


def _over_pairs(
    p: Problem, queries: _Tiles, keys: _Tiles, add: Callable[..., Sums], sums: Sums, more: Any = ()
) -> Sums:
    """`sums = add(p, block, tiles, sums, more)` for each block of pairs.

    The block's q is already multiplied by alpha. `tiles` numbers its query tiles and its key tiles.
    """
    own, size = queries.sequence, keys.row.shape[1]
    lengths = keys.counts[own]
    positions = queries.position + (lengths - queries.counts[own])[:, None]
    per_sequence = {
        name: torch.cat([x, x.new_zeros(1)]).long()
        for name in ("num_targets", "context_lengths")
        if (x := getattr(p, name)) is not None
    }
    context = p.context + (0 if p.context_lengths is None else per_sequence["context_lengths"][own])
    seen = torch.where(positions[:, 0] < context, lengths, lengths.minimum(positions[:, -1] + 1))
    starts = F.pad(ceil_div(seen.clamp(min=0), size).cumsum(0), (1, 0))
    of_queries = {
        "q": queries.pad(p.alpha * widened(p.q)),
        "positions": positions,
        "lengths": lengths,
        "sequences": own,
        "q_times": None if p.q_times is None else queries.pad(p.q_times),
    }
    of_keys = {
        "k": keys.pad(widened(p.k)),
        "v": keys.pad(widened(p.v)),
        "key_positions": keys.position,
        "k_times": None if p.timestamps is None else keys.pad(p.timestamps),
    }

    def body(step: Tensor, sums: Sums, given: Any) -> Sums:
        starts, first_keys, of_queries, of_keys, read, more = given
        count, spare_keys = of_queries["q"].shape[0], of_keys["k"].shape[0] - 1
        pair = step * count + torch.arange(count, device=step.device)
        q_tile, nth, used = locate_rows(starts, pair)
        q_tile = q_tile.where(used, count - 1)
        k_tile = (first_keys[q_tile] + nth).where(used, spare_keys).clamp(max=spare_keys)
        block = Block(**_rows(of_queries, q_tile), **_rows(of_keys, k_tile))
        return add(replace(p, **read, alpha=1.0), block, (q_tile, k_tile), sums, more)

    read = {name: getattr(p, name) for name in _READ_IN_LOOP} | per_sequence
    steps = ceil_div(starts[-1], own.shape[0])
    return repeat(steps, body, sums, (starts, keys.firsts[own], of_queries, of_keys, read, more))


def _rows(tensors: dict[str, Any], index: Tensor) -> dict[str, Any]:
    return {name: None if x is None else x[index] for name, x in tensors.items()}


def _added(sums: Tensor, tile: Tensor, parts: Tensor) -> Tensor:
    """`sums.index_add(0, tile, parts)`, which Inductor would do by atomics, in no fixed order."""
    tile, order = tile.sort(stable=True)
    starts = torch.searchsorted(tile, torch.arange(sums.shape[0], device=tile.device))
    return sums + F.embedding_bag(order, parts.flatten(1), starts, mode="sum").view(sums.shape)

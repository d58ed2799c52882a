"""HSTU attention as the papers write it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from opsreg.kernels.hstu.attention.blocks import Block
from opsreg.kernels.hstu.attention.problem import TIME_BUCKET_STEP, Problem
from opsreg.ops.jagged.rows import locate, pad, room_for, spoil, unpad
from opsreg.ops.ranges import roomy


def padded(p: Problem) -> Tensor:
    """The whole batch as one block, padded to the bounds."""
    longest = room_for(p.max_len)
    most = longest if p.max_queries is None else room_for(p.max_queries)
    lengths, queries = p.offsets.diff().long(), p.q_offsets.diff().long()
    block = Block(
        q=pad(p.q, p.q_offsets, most),
        k=pad(p.k, p.offsets, longest),
        v=pad(p.v, p.offsets, longest),
        positions=(lengths - queries)[:, None] + torch.arange(most, device=p.q.device),
        key_positions=torch.arange(longest, device=p.q.device),
        lengths=lengths,
        sequences=slice(None),
        q_times=None if p.q_times is None else pad(p.q_times, p.q_offsets, most),
        k_times=None if p.timestamps is None else pad(p.timestamps, p.offsets, longest),
    )
    sums = unpad(attend(p, block), p.q_offsets, p.q.shape[0])
    return spoil(scaled(p, sums), p.q_offsets, (lengths <= longest) & (queries <= most))


def attend(p: Problem, block: Block) -> Tensor:
    """Σ_j allowed(i, j) · silu(alpha · q[i]·k[j] + bias(i, j)) · v[j], as [B, M, H, V]."""
    weights = torch.where(allowed(p, block)[:, None], F.silu(scores_of(p, block)), 0)
    return (roomy(F.dropout(weights, p.dropout)) @ roomy(block.v).transpose(1, 2)).transpose(1, 2)


def scores_of(p: Problem, block: Block) -> Tensor:
    """alpha · q[i]·k[j] + bias(i, j), as [B, H, M, N]."""
    scores = roomy(block.q).transpose(1, 2) @ roomy(block.k).permute(0, 2, 3, 1)
    scores = (p.alpha * scores).to(block.q.dtype)
    for name, index in bias_indices(p, block).items():
        bias = getattr(p, name).index_select(0, index.flatten()).view(index.shape)
        scores = scores + bias.to(scores.dtype)[:, None]
    return scores


def bias_indices(p: Problem, block: Block) -> dict[str, Tensor]:
    """Where each of the given tables is read, as [B, M, N]."""
    indices = {}
    if p.position_bias is not None:
        distance = block.key_positions[..., None, :] - block.positions[:, :, None]
        indices["position_bias"] = p.position_bias.shape[0] // 2 + distance
    if p.time_bias is not None and block.q_times is not None and block.k_times is not None:
        gap = (block.q_times.long()[:, :, None] - block.k_times[:, None, :]).double().abs()
        indices["time_bias"] = (gap.clamp(min=1).log() / TIME_BUCKET_STEP).long()
    return {name: x.clamp(0, getattr(p, name).shape[0] - 1) for name, x in indices.items()}


def scaled(p: Problem, sums: Tensor) -> Tensor:
    """`sums` [T, H, V] times scale / divisor."""
    if p.scale is None:
        return (sums / p.divisor).to(p.q.dtype)
    _, _, owned = locate(p.q_offsets, sums.shape[0])
    scale = torch.where(owned, p.scale, 0)[:, None, None]
    return (sums * scale / p.divisor).to(p.q.dtype)


def allowed(p: Problem, block: Block) -> Tensor:
    """Whether the query at position i sees the key at position j, as [B, M, N]."""

    def per_sequence(counts: Tensor | None) -> Tensor:
        return torch.zeros_like(length) if counts is None else counts[block.sequences, None, None]

    i, j = block.positions[:, :, None], block.key_positions[..., None, :]
    length = block.lengths[:, None, None]
    context = p.context + per_sequence(p.context_lengths)
    shift = (context - 1).clamp(min=0)
    m = length - shift - per_sequence(p.num_targets)
    rank_i, rank_j = (i - shift).clamp(min=0), (j - shift).clamp(min=0)
    if p.target_group is None:
        rank_i, rank_j = rank_i.minimum(m), rank_j.minimum(m)

    seen = (i == j) | (rank_i > rank_j)
    if p.target_group is not None:
        same_group = (rank_i - m) // p.target_group == (rank_j - m) // p.target_group
        seen = seen & ((rank_j < m) | same_group)
    if p.window > 0:
        near = rank_i - rank_j <= p.window
        seen = seen & (near | (rank_i >= m - p.full_tail) if p.full_tail > 0 else near)
    seen = seen | ((context > 0) & (rank_i == 0) & (rank_j < m))
    return seen & (i < length) & (j < length)

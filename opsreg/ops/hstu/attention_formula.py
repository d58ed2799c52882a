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
        lengths=lengths,
        sequences=slice(None),
        q_times=None if p.q_times is None else pad(p.q_times, p.q_offsets, most),
        k_times=None if p.timestamps is None else pad(p.timestamps, p.offsets, longest),
    )
    sums = unpad(attend(p, block), p.q_offsets, p.q.shape[0])
    return spoil(scaled(p, sums), p.q_offsets, (lengths <= longest) & (queries <= most))


def attend(p: Problem, block: Block) -> Tensor:
    """Σ_j allowed(i, j) · silu(alpha · q[i]·k[j] + bias(i, j)) · v[j], as [B, M, H, V]."""
    i, j = block.positions[:, :, None], torch.arange(block.k.shape[1], device=p.q.device)
    scores = roomy(block.q).transpose(1, 2) @ roomy(block.k).permute(0, 2, 3, 1)  # [B, H, M, N]
    scores = (p.alpha * scores).to(p.q.dtype)
    if p.position_bias is not None:
        bias = _look_up(p.position_bias, p.position_bias.shape[0] // 2 + j - i)
        scores = scores + bias.to(scores.dtype)[:, None]
    if p.time_bias is not None and block.q_times is not None and block.k_times is not None:
        gap = (block.q_times.long()[:, :, None] - block.k_times[:, None, :]).double().abs()
        bias = _look_up(p.time_bias, (gap.clamp(min=1).log() / TIME_BUCKET_STEP).long())
        scores = scores + bias.to(scores.dtype)[:, None]
    weights = torch.where(_allowed(p, block, i, j)[:, None], F.silu(scores), 0)
    return (roomy(F.dropout(weights, p.dropout)) @ roomy(block.v).transpose(1, 2)).transpose(1, 2)


def scaled(p: Problem, sums: Tensor) -> Tensor:
    """`sums` [T, H, V] times scale / divisor."""
    if p.scale is None:
        return (sums / p.divisor).to(p.q.dtype)
    _, _, owned = locate(p.q_offsets, sums.shape[0])
    scale = torch.where(owned, p.scale, 0)[:, None, None]
    return (sums * scale / p.divisor).to(p.q.dtype)


def _allowed(p: Problem, block: Block, i: Tensor, j: Tensor) -> Tensor:
    """Whether the query at position i sees the key at position j, as [B, M, N]."""

    def per_sequence(counts: Tensor | None) -> Tensor:
        return torch.zeros_like(length) if counts is None else counts[block.sequences, None, None]

    length = block.lengths[:, None, None]
    context = p.context + per_sequence(p.context_lengths)
    shift = (context - 1).clamp(min=0)
    m = length - shift - per_sequence(p.num_targets)
    rank_i, rank_j = (i - shift).clamp(min=0), (j - shift).clamp(min=0)
    if p.target_group is None:
        rank_i, rank_j = rank_i.minimum(m), rank_j.minimum(m)

    allowed = (i == j) | (rank_i > rank_j)
    if p.target_group is not None:
        same_group = (rank_i - m) // p.target_group == (rank_j - m) // p.target_group
        allowed = allowed & ((rank_j < m) | same_group)
    if p.window > 0:
        near = rank_i - rank_j <= p.window
        allowed = allowed & (near | (rank_i >= m - p.full_tail) if p.full_tail > 0 else near)
    allowed = allowed | ((context > 0) & (rank_i == 0) & (rank_j < m))
    return allowed & (i < length) & (j < length)


def _look_up(table: Tensor, index: Tensor) -> Tensor:
    index = index.clamp(0, table.shape[0] - 1)
    return table.index_select(0, index.flatten()).view(index.shape)

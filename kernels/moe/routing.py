"""Each token's best experts, and their shares of a softmax."""

from typing import Any

import torch
from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import program_range
from opsreg.kernels.launch import ceil_div, power_of_two, unit_stride
from opsreg.launching import launch

MOST_EXPERTS = 16384


@triton.jit(do_not_specialize=["tokens"])
def _topk_kernel(
    logits, stride, weights, indices, tokens, EXPERTS: tl.constexpr, K: tl.constexpr,
    RENORMALIZE: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr,
):
    token, expert = program_range(0, BLOCK_T)[:, None], tl.arange(0, BLOCK_E)[None, :]
    free = (token < tokens) & (expert < EXPERTS)
    x = tl.load(logits + token * stride + expert, free, other=-float("inf")).to(tl.float32)
    rank = tl.where(x != x, float("inf"), x)  # As a sort has it, so that NaN picks real experts.
    shares = tl.exp(x - tl.max(rank, 1)[:, None])
    choice = tl.arange(0, BLOCK_K)[None, :]
    chosen, kept = tl.zeros((BLOCK_T, BLOCK_K), tl.int32), tl.zeros((BLOCK_T, BLOCK_K), tl.float32)
    for n in range(K):
        best = tl.max(tl.where(free, rank, -float("inf")), 1)[:, None]
        first = tl.min(tl.where(free & (rank == best), expert, EXPERTS), 1)[:, None]
        share = tl.sum(tl.where(expert == first, shares, 0.0), 1)[:, None]
        chosen, kept = tl.where(choice == n, first, chosen), tl.where(choice == n, share, kept)
        free &= expert != first
    total = tl.sum(kept if RENORMALIZE else shares, 1)[:, None]
    tl.store(weights + token * K + choice, kept / total, (token < tokens) & (choice < K))
    tl.store(indices + token * K + choice, chosen, (token < tokens) & (choice < K))


@triton.jit(do_not_specialize=["tokens"])
def _backward_kernel(
    logits, stride, weights, indices, grad, grad_logits, tokens,
    EXPERTS: tl.constexpr, K: tl.constexpr, RENORMALIZE: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_E: tl.constexpr,
):
    token, expert = program_range(0, BLOCK_T)[:, None], tl.arange(0, BLOCK_E)[None, :]
    inside, shares = (token < tokens) & (expert < EXPERTS), tl.zeros((BLOCK_T, BLOCK_E), tl.float32)
    if not RENORMALIZE:
        x = tl.load(logits + token * stride + expert, inside, other=-float("inf")).to(tl.float32)
        shares = tl.exp(x - tl.max(x, 1)[:, None])
        shares /= tl.sum(shares, 1)[:, None]
    upstream = tl.zeros((BLOCK_T, BLOCK_E), tl.float32)
    for n in range(K):
        at = token * K + n
        mine = expert == tl.load(indices + at, token < tokens, other=0)
        upstream = tl.where(mine, tl.load(grad + at, token < tokens, other=0.0), upstream)
        shares = tl.where(mine, tl.load(weights + at, token < tokens, other=0.0), shares)
    mean = tl.sum(upstream * shares, 1)[:, None]
    tl.store(grad_logits + token * EXPERTS + expert, shares * (upstream - mean), inside)


def _launch(kernel: Any, logits: Tensor, *buffers: Tensor, **constants: Any) -> None:
    logits, tokens, experts = unit_stride(logits), logits.shape[0], int(logits.shape[1])
    columns = power_of_two(experts)
    rows = min(max(512 // columns, 1), 32)
    launch(
        kernel, (ceil_div(tokens, rows),), logits, logits.stride(0), *buffers, tokens, **constants,
        EXPERTS=experts, BLOCK_T=rows, BLOCK_E=columns, num_warps=4 if columns <= 2048 else 16,
    )


def forward(logits: Tensor, k: int, renormalize: bool) -> tuple[Tensor, ...]:
    """The weights and the indices, and both again for the backward."""
    k = int(k)
    results = [logits.new_empty(logits.shape[0], k, dtype=t) for t in (torch.float32, torch.int32)]
    _launch(_topk_kernel, logits, *results, K=k, RENORMALIZE=renormalize, BLOCK_K=power_of_two(k))
    return *results, *results


def backward(
    grad: Tensor, _: Tensor, logits: Tensor, renormalize: bool, shares: Tensor, chosen: Tensor
) -> dict[str, Tensor]:
    out = logits.new_empty(logits.shape)
    _launch(
        _backward_kernel, logits, shares, chosen, grad.contiguous(), out,
        K=int(chosen.shape[1]), RENORMALIZE=renormalize,
    )
    return {"logits": out}

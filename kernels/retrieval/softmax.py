"""The sampled softmax, which reads each drawn row once in each pass and keeps none.

The forward sums the rows by their weights as attention does, which is already a query's gradient.
The backward sorts the draws by item and sums queries, so it needs no atomics. Stretches of draws
that have only one item are summed first, so that a popular item holds up no program.

A token's *draws* are its positive and then its negatives. The positive's weight is minus the
negatives' *share*, since p - 1 would lose digits. So its place among the saved logits holds the
greatest of theirs.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import block_range, nans
from opsreg.kernels.launch import packed, power_of_two, unit_stride, varying
from opsreg.launching import grouped, launch

WIDEST = 4096
_STRETCH = tl.constexpr(512)


@triton.jit
def _logits(query, catalogue, log_q, ids, wanted, WIDTH: tl.constexpr):
    """Of `ids` [R], with their rows. An id outside the catalogue gives NaN."""
    items, stride, count, temperature = catalogue
    column, found = tl.arange(0, query.shape[1])[None, :], wanted & (ids >= 0) & (ids < count)
    at = items + ids.to(tl.int64)[:, None] * stride + column
    rows = tl.load(at, found[:, None] & (column < WIDTH), other=0.0).to(tl.float32)
    logits = tl.sum(rows * query, 1) / tl.cast(temperature, tl.float32)
    if log_q is not None:
        logits -= tl.load(log_q + ids, found, other=0.0).to(tl.float32)
    return tl.where(found, logits, tl.where(wanted, nans(ids.shape), -float("inf"))), rows


@triton.jit(do_not_specialize=["count", "drawn"])
def _forward_kernel(
    queries, query_stride, items, stride, count, positives, negatives, drawn, log_q, temperature,
    losses, saved, shares, slopes,
    WIDTH: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_W: tl.constexpr,
):
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_W)[None, :]
    query = tl.load(queries + token * query_stride + column, column < WIDTH, other=0.0)
    query, positive = query.to(tl.float32), tl.load(positives + token + tl.arange(0, 1))
    catalogue = items, stride, count, temperature
    row_max, row_sum = tl.full((), -3e38, tl.float32), tl.zeros((), tl.float32)
    acc = tl.zeros((1, BLOCK_W), tl.float32)
    for first in range(0, drawn, BLOCK_R):
        draw = block_range(first, BLOCK_R)
        ids = tl.load(negatives + token * drawn + draw, draw < drawn, other=0)
        wanted = (draw < drawn) & (ids != positive)
        logits, rows = _logits(query, catalogue, log_q, ids, wanted, WIDTH)
        new_max = tl.maximum(row_max, tl.max(logits))
        weights, rescale = tl.exp(logits - new_max), tl.exp(row_max - new_max)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights)
        if saved is not None:
            tl.store(saved + token * (drawn + 1) + 1 + draw, logits, draw < drawn)
            acc = acc * rescale + tl.sum(weights[:, None] * rows, 0)[None, :]
    own, own_row = _logits(query, catalogue, log_q, positive, token >= 0, WIDTH)
    own, divisor = tl.sum(own), tl.where(row_sum == 0, 1.0, row_sum)
    odds = tl.where(row_sum == 0, -float("inf"), row_max) - own + tl.log(divisor)
    lesser = tl.exp(-tl.abs(odds))
    tl.store(losses + token, tl.maximum(odds, 0.0) + _log1p(lesser))
    if saved is not None:
        share = tl.where(odds > 0, 1.0, lesser) / (1.0 + lesser)
        tl.store(saved + token * (drawn + 1), row_max)
        tl.store(shares + 2 * token, share)
        tl.store(shares + 2 * token + 1, share / divisor)
        tl.store(slopes + token * WIDTH + column, (acc / divisor - own_row) / 2, column < WIDTH)


@triton.jit
def _log1p(x):
    rounded = tl.where(1.0 + x == 1.0, 2.0, 1.0 + x)
    return x * tl.where(1.0 + x == 1.0, 1.0, tl.log(rounded) / (rounded - 1.0))


def _tile(width: int) -> dict[str, int]:
    """Few warps, since each step sums across all of them twice."""
    columns = power_of_two(width, 16)
    warps = max(columns // 1024, 1)
    rows = min(4096 * warps // columns, 32)
    return {"WIDTH": width, "BLOCK_R": rows, "BLOCK_W": columns, "num_warps": warps}


def forward(
    queries: Tensor, items: Tensor, positives: Tensor, negatives: Tensor, log_q: Tensor | None,
    temperature: float, needs_grad: tuple[str, ...],
) -> tuple[Any, ...]:
    """The losses, and what the backward takes. A slope is halved, so that float16 holds it."""
    queries, items, (tokens, drawn) = unit_stride(queries), unit_stride(items), negatives.shape
    losses = queries.new_empty(tokens, dtype=torch.float32)
    saved: Any = None, None, None
    if needs_grad:
        logits, shares = losses.new_empty(tokens, drawn + 1), losses.new_empty(tokens, 2)
        saved = logits, shares, queries.new_empty(queries.shape)
    launch(
        _forward_kernel, (tokens,), queries, queries.stride(0), items, items.stride(0),
        items.shape[0], packed(positives), packed(negatives), drawn, packed(log_q),
        varying(temperature), losses, *saved, **_tile(int(queries.shape[1])),
    )
    return losses, *saved


class Draws(NamedTuple):
    """All tokens' draws, sorted by item."""

    ids: Any
    order: Any
    starts: Any
    """Of each item's draws, and their end."""


def sort_draws(positives: Tensor, negatives: Tensor, count: Any) -> Draws:
    ids = torch.cat([x.clamp(-1, count).int() for x in (positives[:, None], negatives)], 1)
    ids, order = map(packed, ids.flatten().sort(stable=True))
    every = torch.arange(count + 1, device=ids.device, dtype=ids.dtype)
    return Draws(ids, order, torch.searchsorted(ids, every))


def weights_of(logits: Tensor, shares: Tensor, grad: Tensor) -> Tensor:
    """The gradient of each draw's logit. `shares` [T, 2] has all negatives' and the greatest's."""
    weights = (logits - logits[:, :1]).exp_().mul_(shares[:, 1:] * grad[:, None])
    weights[:, 0] = -shares[:, 0] * grad
    return weights


class _Terms(NamedTuple):
    queries: Any
    stride: Any
    weights: Any
    each: Any
    """A token's draws."""
    temperature: Any


@triton.jit
def _add_draws(sums, terms, draws, begin, end, WIDTH: tl.constexpr, BLOCK_R: tl.constexpr):
    """To an item's sum of weighted queries, and to that of its weights."""
    acc, total = sums
    column = tl.arange(0, acc.shape[1])[None, :]
    for first in range(begin, end, BLOCK_R):
        at = block_range(first, BLOCK_R)
        draw = tl.load(draws.order + at, at < end, other=0)
        weights = tl.load(terms.weights + draw, at < end, other=0.0)
        starts = terms.queries + (draw // terms.each)[:, None] * terms.stride
        rows = tl.load(starts + column, (at < end)[:, None] & (column < WIDTH), other=0.0)
        acc += tl.sum(rows.to(tl.float32) * weights[:, None], 0)[None, :]
        total += tl.sum(weights)
    return acc, total


@grouped
@triton.jit(do_not_specialize=["draws"])
def _stretch_kernel(
    terms, draws, parts, WIDTH: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_W: tl.constexpr
):
    stretch, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_W)[None, :]
    begin = stretch * _STRETCH
    if tl.load(draws.ids + begin) == tl.load(draws.ids + begin + _STRETCH - 1):
        sums = tl.zeros((1, BLOCK_W), tl.float32), tl.zeros((), tl.float32)
        acc, total = _add_draws(sums, terms, draws, begin, begin + _STRETCH, WIDTH, BLOCK_R)
        tl.store(parts + stretch * (WIDTH + 1) + column, acc, column < WIDTH)
        tl.store(parts + stretch * (WIDTH + 1) + WIDTH, total)


@grouped
@triton.jit(do_not_specialize=["draws"])
def _item_kernel(
    terms, draws, parts, grad_items, grad_log_q,
    WIDTH: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_W: tl.constexpr,
):
    item, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_W)[None, :]
    begin, end = tl.load(draws.starts + item), tl.load(draws.starts + item + 1)
    first, last = tl.cdiv(begin, _STRETCH), end // _STRETCH
    sums = tl.zeros((1, BLOCK_W), tl.float32), tl.zeros((), tl.float32)
    head = tl.where(first < last, first * _STRETCH, end)
    sums = _add_draws(sums, terms, draws, begin, head, WIDTH, BLOCK_R)
    tail = tl.where(first < last, last * _STRETCH, end)
    acc, total = _add_draws(sums, terms, draws, tail, end, WIDTH, BLOCK_R)
    for stretch in range(first, last):
        acc += tl.load(parts + stretch * (WIDTH + 1) + column, column < WIDTH, other=0.0)
        total += tl.load(parts + stretch * (WIDTH + 1) + WIDTH)
    acc /= tl.cast(terms.temperature, tl.float32)
    tl.store(grad_items + item * WIDTH + column, acc, column < WIDTH)
    tl.store(grad_log_q + item, -total)


def backward(
    grad: Tensor, queries: Tensor, positives: Tensor, negatives: Tensor, items_shape: Any,
    temperature: float, logits: Tensor, shares: Tensor, slopes: Tensor, needs_grad: tuple[str, ...],
) -> dict[str, Tensor]:
    grads, (count, width) = {}, (items_shape[0], int(items_shape[1]))
    if "items" in needs_grad or "log_q" in needs_grad:
        queries, draws = unit_stride(queries), sort_draws(positives, negatives, count)
        weights, stretches = weights_of(logits, shares, grad), logits.numel() // _STRETCH.value
        terms = _Terms(queries, queries.stride(0), weights, logits.shape[1], varying(temperature))
        parts, tile = logits.new_empty(stretches + 1, width + 1), _tile(width)
        grads = {"items": queries.new_empty(count, width), "log_q": logits.new_empty(count)}
        launch(_stretch_kernel, (stretches,), terms, draws, parts, **tile, ahead=[{}])
        launch(_item_kernel, (count,), terms, draws, parts, *grads.values(), **tile)
        del draws, weights, terms, parts
    factors = (2 * grad * shares[:, 0] / temperature)[:, None]
    return grads | {"queries": torch.mul(slopes, factors, out=torch.empty_like(slopes))}

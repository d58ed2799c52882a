"""Reads a dense mask as a table of keys. Nothing is assumed of how the model made it."""

from typing import NamedTuple

import torch
from torch import Tensor

from opsreg import _torch
from opsreg.errors import ArgumentError

_KEPT = "_opsreg_layouts"


class Layout(NamedTuple):
    """For keys [B, Hkv, Lk, D] as B · Hkv sequences, in pages of one."""

    offsets: Tensor
    lengths: Tensor
    table: Tensor
    causal: bool
    left: int


def shared_by_layers(mask: Tensor | None) -> Tensor | None:
    """Lets the first layer that reads the mask keep its layout for the others."""
    if mask is not None and not torch.compiler.is_compiling():
        setattr(mask, _KEPT, {})
    return mask


def layout(
    mask: Tensor | None, key: Tensor, queries: int, causal: bool, window: int | None
) -> Layout | None:
    """None if paged attention cannot mean the same. Without a mask it is SDPA's meaning."""
    batch, key_heads, keys, _ = key.shape
    if not (key.numel() and queries):
        return None
    if mask is None:
        causal = bool(causal and queries > 1)
        if causal and queries > keys:
            return None
        seen = torch.arange(keys, device=key.device) < (queries if causal else keys)
        return _listing(seen.expand(batch, keys), key_heads, queries, causal)
    if mask.shape != (batch, 1, queries, keys) or mask.requires_grad:
        return None
    if torch.compiler.is_compiling():  # Any other would need the mask's values.
        plain = queries == 1 and mask.dtype == torch.bool
        return _listing(mask[:, 0, 0], key_heads, 1, False) if plain else None
    kept = getattr(mask, _KEPT, {})
    if (facts := (key_heads, window, _torch.writes_to(mask))) not in kept:
        kept[facts] = _read(mask[:, 0], key_heads, window)
    return kept[facts]


def _read(mask: Tensor, key_heads: int, window: int | None) -> Layout | None:
    """For several queries or an additive mask, it waits for the device to compare meanings."""
    if mask.is_floating_point() and ((mask == 0) | (mask <= torch.finfo(mask.dtype).min)).all():
        mask = mask == 0
    if mask.dtype != torch.bool:
        return None
    queries, seen = mask.shape[1], mask.any(1)
    if queries == 1 or torch.equal(mask, seen[:, None].expand_as(mask)):
        return _listing(seen, key_heads, queries, False)
    place = seen.cumsum(1, dtype=torch.int32)[:, None] - 1
    position = place[:, :, -1:] + torch.arange(1 - queries, 1, device=mask.device)[:, None]
    causal = seen[:, None] & (place <= position)
    if torch.equal(mask, causal):
        return _listing(seen, key_heads, queries, True)
    if window and torch.equal(mask, causal & (place > position - window)):
        return _listing(seen, key_heads, queries, True, window - 1)
    return None


def _listing(seen: Tensor, key_heads: int, queries: int, causal: bool, left: int = -1) -> Layout:
    """Of the keys [B, Lk] that any query sees."""
    (batch, keys), device = seen.shape, seen.device
    sequences = torch.arange(batch * key_heads + 1, device=device)
    order = (~seen).to(torch.int8).argsort(dim=1, stable=True)
    table = sequences[:-1].view(batch, key_heads, 1) * keys + order[:, None]
    lengths = seen.sum(1, keepdim=True).expand(batch, key_heads).flatten()
    return Layout(sequences * queries, lengths, table.flatten(0, 1), causal, left)


def additive(mask: Tensor | None, query: Tensor, key: Tensor, causal: bool) -> Tensor | None:
    """The same mask, as eager attention takes it."""
    if mask is None and causal and query.shape[2] > 1:
        mask = query.new_ones(1, 1, query.shape[2], key.shape[2], dtype=torch.bool).tril()
    if mask is None or mask.dtype != torch.bool:
        return mask
    return query.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(query.dtype).min)


def narrowed(mask: Tensor | None, indices: Tensor, key: Tensor) -> Tensor:
    """An additive mask that also hides all but the keys `indices` [B, Lq, n], where -1 is none."""
    if indices.ndim != 3:
        raise ArgumentError(
            f"the model's sparse indices have shape {list(indices.shape)}, but opsreg follows only "
            "[batch, queries, chosen]; use attn_implementation='sdpa' or 'eager'"
        )
    keys, least = key.shape[2], torch.finfo(key.dtype if mask is None else mask.dtype).min
    places = indices.long().where((indices >= 0) & (indices < keys), keys)
    chosen = places.new_zeros(*places.shape[:2], keys + 1, dtype=torch.bool).scatter(
        2, places, True
    )
    return torch.where(
        chosen[:, None, :, :keys], key.new_zeros(()) if mask is None else mask, least
    )

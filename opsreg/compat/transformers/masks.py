"""Dense masks, and the same as tables of keys. Nothing here reads a value on the host."""

import inspect
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import MODEL_MAPPING, masking_utils

from opsreg import _torch
from opsreg.errors import ArgumentError

_KEPT = "_opsreg_meaning"
_WINDOW = masking_utils.sliding_window_overlay(1).__code__
_BOTH = masking_utils.and_masks().__code__


class Layout(NamedTuple):
    """For keys [B, Hkv, Lk, D] in pages of one, where key j of entry b is page b · Hkv · Lk + j."""

    offsets: Tensor
    lengths: Tensor
    table: Tensor
    causal: bool
    left: int
    has_holes: bool


@dataclass
class _Meaning:
    """What a mask was made from. The first layer that reads it keeps its layout for the others."""

    padding: Tensor | None
    length: Any
    """The keys up to the last query's own, or all if it is not causal."""
    causal: bool
    left: int
    writes: int
    layouts: dict[int, Layout] = field(default_factory=dict)


def make(config: Any = None, **options: Any) -> Tensor | None:
    """SDPA's Boolean mask, or for a model that may add it to its scores the eager one."""
    is_boolean = _takes_sdpa_masks(type(config))
    build = masking_utils.sdpa_mask if is_boolean else masking_utils.eager_mask
    if torch.compiler.is_compiling():
        return build(config=config, **options)
    padding, rule = options.get("attention_mask"), _rule(options.get("mask_function"))
    queries, keys, first = options["q_length"], options["kv_length"], options.get("kv_offset", 0)
    length = options.get("q_offset", 0) + (queries - first)
    if padding is not None:
        padding = masking_utils.prepare_padding_mask(padding, keys, first)[:, first : first + keys]
        if not torch.is_grad_enabled():  # Only SDPA gains by asking whether it hides anything.
            options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    sees_all = rule == (True, -1) and queries == 1 and isinstance(length, int) and length == keys
    if sees_all and is_boolean and padding is not None and padding.dtype == torch.bool:
        mask = padding[:, None, None]
    else:
        mask = build(config=config, **options)
    if mask is not None and rule is not None:
        meaning = _Meaning(padding, length if rule[0] else keys, *rule, _torch.writes_to(mask))
        setattr(mask, _KEPT, meaning)
    return mask


@torch.compiler.assume_constant_result
def _takes_sdpa_masks(config: type) -> bool:
    models = MODEL_MAPPING.get(config, ())
    models = models if isinstance(models, tuple | list) else [models]
    return bool(models) and all(m._supports_sdpa and m._supports_attention_backend for m in models)


def _rule(function: Any) -> tuple[bool, int] | None:
    """Whether it is causal, and how far back a query sees. None unless it is one of three."""
    if function is masking_utils.bidirectional_mask_function:
        return False, -1
    if function is None or function is masking_utils.causal_mask_function:
        return True, -1
    if getattr(function, "__code__", None) is not _BOTH:
        return None
    window, *rest = inspect.getclosurevars(function).nonlocals["mask_functions"]
    if getattr(window, "__code__", None) is _WINDOW and [*map(_rule, rest)] == [(True, -1)]:
        size = inspect.getclosurevars(window).nonlocals["sliding_window"]
        return (True, size - 1) if size > 0 else None
    return None


def _meaning(mask: Tensor) -> _Meaning | None:
    meaning = None if torch.compiler.is_compiling() else getattr(mask, _KEPT, None)
    return meaning if meaning and meaning.writes == _torch.writes_to(mask) else None


def layout(mask: Tensor | None, key: Tensor, queries: int, causal: bool) -> Layout | None:
    """None if paged attention cannot be known to mean the same. No mask has SDPA's meaning."""
    batch, key_heads, keys, _ = key.shape
    if not (key.numel() and queries):
        return None
    if mask is None:
        causal = bool(causal and queries > 1)
        fits = not causal or queries <= keys
        return _listing(None, queries if causal else keys, key, queries, causal) if fits else None
    if mask.shape != (batch, 1, queries, keys) or mask.requires_grad:
        return None
    if known := _meaning(mask):
        if key_heads not in known.layouts:
            listing = _listing(known.padding, known.length, key, queries, known.causal, known.left)
            known.layouts[key_heads] = listing
        return known.layouts[key_heads]
    if queries > 1 or mask.dtype != torch.bool:
        return None
    length = (mask[:, 0, 0] * torch.arange(1, keys + 1, device=key.device)).amax(1)
    return _listing(mask[:, 0, 0], length, key, 1, False)


def _listing(
    seen: Tensor | None, length: Any, key: Tensor, queries: int, causal: bool, left: int = -1
) -> Layout:
    """Of the keys below `length` that are `seen` [B, Lk]."""
    (batch, key_heads, keys, _), device = key.shape, key.device
    table = torch.arange(batch * key_heads * keys, device=device).view(batch, -1)[:, :keys]
    table = table.contiguous() if seen is None else table.where(seen.bool(), -1)
    offsets = torch.arange(0, (batch + 1) * queries, queries, device=device)
    return Layout(offsets, table.new_zeros(batch) + length, table, causal, left, seen is not None)


def _causal(query: Tensor, key: Tensor, causal: bool) -> Tensor | None:
    """What no mask stands for."""
    if not causal or query.shape[2] == 1:
        return None
    return query.new_ones(1, 1, query.shape[2], key.shape[2], dtype=torch.bool).tril()


def additive(mask: Tensor | None, query: Tensor, key: Tensor, causal: bool) -> Tensor | None:
    """The same mask, as eager attention takes it."""
    mask = _causal(query, key, causal) if mask is None else mask
    if mask is None or mask.dtype != torch.bool:
        return mask
    return query.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(query.dtype).min)


def narrowed(mask: Any, indices: Tensor, query: Tensor, key: Tensor, causal: bool) -> Tensor:
    """A mask that also hides all but the keys `indices` [B, Lq, n], where -1 is none."""
    if indices.ndim != 3:
        raise ArgumentError(
            f"the model's sparse indices have shape {list(indices.shape)}, but opsreg follows only "
            "[batch, queries, chosen]; use attn_implementation='sdpa' or 'eager'"
        )
    keys, mask = key.shape[2], _causal(query, key, causal) if mask is None else mask
    places = indices.long().where((indices >= 0) & (indices < keys), keys)
    chosen = places.new_zeros(*places.shape[:2], keys + 1, dtype=torch.bool)
    chosen = chosen.scatter(2, places, True)[:, None, :, :keys]
    if mask is not None and mask.is_floating_point():
        least = torch.finfo(mask.dtype).min
        if query.shape[2] > 1:
            return mask.where(chosen, least)
        only_hides = ((mask == 0) | (mask <= least)).all()
        _torch.assert_on_device(only_hides, "beside sparse indices, a mask may only hide keys")
        mask = mask == 0
    return chosen if mask is None else chosen & mask

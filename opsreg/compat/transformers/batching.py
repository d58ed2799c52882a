"""Continuous batching, whose one row of tokens has many sequences, on `paged_attention`."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.generation.continuous_batching import continuous_api, initialization

from opsreg import ops
from opsreg.ops.paged.rows import slots_at

NAMES = "opsreg", "paged|opsreg"
_PAGE = 64


@functools.cache
def admit() -> None:
    """Transformers has no hook for this, so it is told that ours is a kind of FlashAttention.

    Otherwise it would refuse ours or replace it, and use neither block tables nor CUDA graphs.
    """
    is_flash = initialization.is_flash_attention_requested

    def is_flash_or_ours(config: Any = None, **options: Any) -> bool:
        asked = options.get("requested_attention_implementation")
        ours = getattr(config, "_attn_implementation", asked) in NAMES
        return ours or is_flash(config, **options)

    def importing(theirs: Any, name: str) -> Any:
        return ((forward,) * 3, forward) if name in NAMES else theirs(name)

    for module in (continuous_api, initialization):
        module.is_flash_attention_requested = is_flash_or_ours
    for name in ("lazy_import_flash_attention", "lazy_import_paged_flash_attention"):
        if theirs := getattr(initialization, name, None):
            setattr(initialization, name, functools.partial(importing, theirs))


def forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any], **scoring: Any
) -> Tensor:
    """With a block table a step decodes, and its keys are yet to be written. Without one they have
    been gathered from the cache, each sequence's after the last one's.
    """
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    if options.get("cache") is not None:
        k, v, options = _updated(module.layer_idx, key, value, options)
    starts, table = options["cu_seq_lens_k"], options.get("block_table")
    lengths, left = starts.diff(), (options.get("sliding_window") or 0) - 1
    if table is None:
        caches = _from_each_row(k), _from_each_row(v)
        steps = torch.arange(0, options["max_length_k"], _PAGE, device=q.device, dtype=starts.dtype)
        table = (starts[:-1, None] + steps).clamp(max=k.shape[0] - 1)
    else:
        caches, last = (options["k_cache"], options["v_cache"]), (lengths - 1).long()
        page = table.gather(1, (last // caches[0].shape[1]).clamp(min=0)[:, None])[:, 0]
        ops.paged_write(*caches, k, v, slots_at(caches[0], page.where(last >= 0, -1), last))
    return ops.paged_attention(
        q, *caches, options["cu_seq_lens_q"], lengths, table, causal=True, window_size=(left, -1),
        **scoring,
    )[None]  # fmt: skip


def _from_each_row(rows: Tensor) -> Tensor:
    """Pages that overlap, of which one begins at each of the rows."""
    return F.pad(rows, (0, 0, 0, 0, 0, _PAGE - 1)).contiguous().unfold(0, _PAGE, 1).movedim(3, 1)


def _updated(layer: int, key: Tensor, value: Tensor, options: dict[str, Any]) -> tuple[Any, ...]:
    """What later versions of transformers do themselves, and 5.17 leaves to the attention."""
    cache, window = options["cache"], options["cache"].sliding_windows[layer]
    kind = "full_attention" if window == 1 else "sliding_attention"
    starts, longest = (
        x[kind] if isinstance(x, dict) else x
        for x in (options["cu_seq_lens_k"], options["max_seqlen_k"])
    )
    own = {
        "cu_seq_lens_k": starts,
        "max_length_k": longest,
        "sliding_window": window * (window > 1),
    }
    if options.get("block_table") is None:
        k, v = cache.update(key, value, layer, options["read_index"], options["write_index"])
        return k, v, options | own
    group, nth = cache.layer_index_to_group_indices[layer]
    for name, slots in (("k_cache", cache.key_cache), ("v_cache", cache.value_cache)):
        own[name] = slots[nth].unflatten(0, (-1, cache.block_size))
    own["block_table"] = options["block_table"][group]
    return key[0].transpose(0, 1), value[0].transpose(0, 1), options | own

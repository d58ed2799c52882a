"""A module's attention as `paged_attention` where that means the same, and otherwise as its own."""

import sys
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_MAPPING, masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from opsreg import ops
from opsreg.compat.transformers import masks
from opsreg.errors import ArgumentError

_EAGER_ONLY = ("s_aux", "sinks", "position_bias", "alibi", "head_mask")
_REFUSED = ("block_indices", "cache")
"""Block-sparse attention and continuous batching, whose masks leave out what these say."""


def make_mask(config: Any = None, **options: Any) -> Tensor | None:
    """SDPA's Boolean mask, or for a model that may add it to its scores the eager one."""
    make = masking_utils.sdpa_mask if _takes_sdpa_masks(type(config)) else masking_utils.eager_mask
    return masks.shared_by_layers(make(config=config, **options))


@torch.compiler.assume_constant_result
def _takes_sdpa_masks(config: type) -> bool:
    models = MODEL_MAPPING.get(config, ())
    models = models if isinstance(models, tuple | list) else [models]
    return bool(models) and all(m._supports_sdpa and m._supports_attention_backend for m in models)


def forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None,
    dropout: float = 0.0, scaling: float | None = None, **options: Any,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    if refused := [name for name in _REFUSED if options.get(name) is not None]:
        raise ArgumentError(
            f"{type(module).__name__} passes its attention {refused[0]}, which opsreg cannot "
            "follow; use attn_implementation='sdpa' or 'eager' for this model"
        )
    causal = options.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    if (indices := options.pop("indices", None)) is not None:
        attention_mask = masks.narrowed(
            masks.additive(attention_mask, query, key, causal), indices, key
        )
    plain = all(options.get(name) is None for name in _EAGER_ONLY)
    plain = plain and not options.get("output_attentions")
    if plain and not dropout and not any(x.requires_grad for x in (query, key, value)):
        layout = masks.layout(
            attention_mask, key, query.shape[2], causal, options.get("sliding_window")
        )
        if layout is not None:
            return _paged(query, key, value, layout, scaling, options.get("softcap")), None

    options |= {"dropout": dropout, "scaling": scaling}
    own = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    if plain and not options.get("softcap"):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if own is None:
        raise ArgumentError(f"{type(module).__name__} needs attn_implementation='eager'")
    return own(
        module, query, key, value, masks.additive(attention_mask, query, key, causal), **options
    )


def _paged(
    query: Tensor, key: Tensor, value: Tensor, layout: masks.Layout, scale: Any, softcap: Any
) -> Tensor:
    """Each key head of each entry is a sequence, so a dense cache is already in pages of one."""
    (batch, heads, queries, width), key_heads = query.shape, key.shape[1]
    q = query.unflatten(1, (key_heads, -1)).transpose(2, 3).reshape(-1, heads // key_heads, width)
    k, v = (x.to(key.dtype).reshape(-1, 1, 1, x.shape[3]) for x in (key, value))
    out = ops.paged_attention(
        q, k, v, layout.offsets, layout.lengths, layout.table, softmax_scale=scale,
        causal=layout.causal, window_size=(layout.left, -1), softcap=float(softcap or 0),
    )  # fmt: skip
    out = out.view(batch, key_heads, queries, heads // key_heads, value.shape[3])
    return out.transpose(1, 2).reshape(batch, queries, heads, value.shape[3]).contiguous()

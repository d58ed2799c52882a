"""A module's attention as `paged_attention` where that means the same, and otherwise as its own."""

import sys
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from opsreg import ops
from opsreg.compat.transformers import batching, masks
from opsreg.errors import ArgumentError

_EAGER_ONLY = ("position_bias", "alibi", "head_mask")


def forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None,
    dropout: float = 0.0, scaling: float | None = None, **options: Any,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    is_batched = options.get("read_index") is not None
    refused = ["block_indices", *((*_EAGER_ONLY, "indices") if is_batched else ())]
    if name := next((name for name in refused if options.get(name) is not None), None):
        raise ArgumentError(
            f"{type(module).__name__} passes its attention {name}, which opsreg cannot "
            "follow; use attn_implementation='sdpa' or 'eager' for this model"
        )
    sinks, softcap = options.get("s_aux", options.get("sinks")), float(options.get("softcap") or 0)
    scoring = {"softmax_scale": scaling, "softcap": softcap}
    if is_batched:
        return batching.forward(module, query, key, value, options, sinks=sinks, **scoring), None

    causal = options.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    if (indices := options.pop("indices", None)) is not None:
        attention_mask = masks.narrowed(attention_mask, indices, query, key, causal)
    plain = all(options.get(name) is None for name in _EAGER_ONLY)
    plain = plain and not options.get("output_attentions")
    learns = torch.is_grad_enabled() and any(
        x is not None and x.requires_grad for x in (query, key, value, sinks)
    )
    if plain and not (dropout or learns):
        layout = masks.layout(attention_mask, key, query.shape[2], causal)
        if layout is not None:
            return _paged(query, key, value, layout, sinks, scoring), None

    options |= {"dropout": dropout, "scaling": scaling}
    own = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    if plain and not softcap and sinks is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if own is None:
        raise ArgumentError(f"{type(module).__name__} needs attn_implementation='eager'")
    return own(
        module, query, key, value, masks.additive(attention_mask, query, key, causal), **options
    )


def _paged(
    query: Tensor, key: Tensor, value: Tensor, layout: masks.Layout, sinks: Any, scoring: Any
) -> Tensor:
    """A dense cache is already in pages of one key, whose heads lie far apart."""
    (batch, heads, queries, width), (key_heads, keys) = query.shape, key.shape[1:3]
    pages = (batch - 1) * key_heads * keys + keys

    def paged(x: Tensor) -> Tensor:
        x, size = x.contiguous(), x.shape[3]
        return x.as_strided((pages, 1, key_heads, size), (size, 0, keys * size, 1))

    q = query.squeeze(2) if queries == 1 else query.transpose(1, 2).reshape(-1, heads, width)
    k, v = paged(key), paged(value if value.dtype == key.dtype else value.to(key.dtype))
    out = ops.paged_attention(
        q, k, v, layout.offsets, layout.lengths, layout.table, causal=layout.causal,
        window_size=(layout.left, -1), sinks=sinks, skip_missing_pages=layout.has_holes, **scoring,
    )  # fmt: skip
    return out.view(batch, queries, heads, value.shape[3])

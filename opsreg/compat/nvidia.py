"""The attention, the ranking checkpoints and the DynamicEmb dumps of NVIDIA's recsys-examples."""

from collections.abc import Mapping

import torch
from torch import Tensor

from opsreg import ops
from opsreg.compat.checkpoints import require_keys, require_shape
from opsreg.compat.dynamicemb import dump_embeddings, load_embeddings
from opsreg.nn import HSTURanker
from opsreg.ops.expect import one_of

__all__ = ["dump_embeddings", "hstu_mha", "load_embeddings", "load_ranker"]

_PREPROCESSOR = "_hstu_block._preprocessor."
_PREFIXES = {
    "stack.layers.": "_hstu_block._attention_layers.",
    "head.": "_mlp._mlp.",
    "item_mlp.": _PREPROCESSOR + "_item_mlp._mlp.",
    "context_mlp.": _PREPROCESSOR + "_contextual_mlp._mlp.",
    "positions.weight": _PREPROCESSOR + "_positional_encoder._position_embeddings_weight",
}
# Our name, then the fused layer's and the tensor-parallel layer's.
_LAYER_KEYS = {
    "input_norm_weight": ("_input_layernorm_weight", "_input_layernorm_weight"),
    "input_norm_bias": ("_input_layernorm_bias", "_input_layernorm_bias"),
    "uvqk_weight": ("_linear_uvqk_weight", "_linear_uvqk.weight"),
    "uvqk_bias": ("_linear_uvqk_bias", "_linear_uvqk.bias"),
    "output_norm_weight": ("_output_layernorm_weight", "_output_ln_dropout_mul.weight"),
    "output_norm_bias": ("_output_layernorm_bias", "_output_ln_dropout_mul.bias"),
    "output_weight": ("_linear_proj_weight", "_linear_proj.weight"),
}


def hstu_mha(
    max_seq_len: int,
    alpha: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    causal: bool = True,
    dropout_pr: float = 0.0,
    training: bool = True,
    num_targets: Tensor | None = None,
    num_contextuals: int | Tensor | None = None,
    max_attn_len: int | None = None,
    target_group_size: int = 1,
    scaling_seqlen: int = -1,
) -> Tensor:
    one_of("causal", causal, [True])
    context_lengths = num_contextuals if isinstance(num_contextuals, Tensor) else None
    shared = None if isinstance(num_contextuals, Tensor) else num_contextuals
    return ops.hstu_attention(
        q, k, v, seq_offsets,
        max_len=max_seq_len,
        alpha=alpha,
        divisor=max_seq_len if scaling_seqlen == -1 else scaling_seqlen,
        num_targets=num_targets,
        context=0 if shared is None else shared,
        context_lengths=context_lengths,
        window=0 if max_attn_len is None else max_attn_len,
        target_group=target_group_size,
        dropout=dropout_pr if training else 0.0,
    )  # fmt: skip


def load_ranker(model: HSTURanker, state_dict: Mapping[str, Tensor]) -> None:
    """Loads the dense weights of a ranking checkpoint, of fused or of tensor-parallel layers.

    NVIDIA stores the id tables apart, so `model.items`, `actions` and `contexts` stay as they are.
    A mismatch raises and changes nothing. This is unverified against a real checkpoint.
    """
    given = {
        key: tensor
        for key, tensor in state_dict.items()
        if not key.startswith("_embedding_collection.") and not key.endswith("._extra_state")
    }
    parallel = any(key.endswith("._linear_uvqk.weight") for key in given)
    ours = {k: x for k, x in model.state_dict().items() if k.startswith(tuple(_PREFIXES))}
    names = {_their_key(key, parallel): key for key in ours}
    require_keys(given, names)
    heads = model.stack.layers[0].config.heads  # type: ignore[union-attr]
    converted = {}
    for theirs, key in names.items():
        transposed = parallel and key.endswith(("uvqk_weight", "output_weight"))
        require_shape(theirs, given[theirs], ours[key].T if transposed else ours[key])
        tensor = given[theirs].T if transposed else given[theirs]
        if parallel and key.endswith(("uvqk_weight", "uvqk_bias")):
            tensor = tensor.unflatten(-1, (heads, 4, -1)).transpose(-3, -2).flatten(-3)
        converted[key] = tensor
    with torch.no_grad():
        for key, tensor in converted.items():
            ours[key].copy_(tensor)


def _their_key(key: str, parallel: bool) -> str:
    prefix = next(prefix for prefix in _PREFIXES if key.startswith(prefix))
    key = _PREFIXES[prefix] + key.removeprefix(prefix)
    owner, _, name = key.rpartition(".")
    return f"{owner}.{_LAYER_KEYS[name][parallel]}" if name in _LAYER_KEYS else key

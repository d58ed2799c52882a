"""Loads the ranking checkpoints of NVIDIA's recsys-examples."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opsreg import _torch
from opsreg.compat.checkpoints import require_keys, require_shape
from opsreg.errors import ArgumentError
from opsreg.nn import HSTURanker
from opsreg.ops.expect import at_least

_TABLES = "_embedding_collection."
_SHARDED = {"._linear_uvqk.weight": 0, "._linear_uvqk.bias": 0, "._linear_proj.weight": 1}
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


def load_ranker(
    model: HSTURanker,
    state_dict: Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]],
    *,
    tables: Mapping[str, Tensor | None] | None = None,
) -> None:
    """Loads a ranking checkpoint, of fused or of tensor-parallel layers.

    `state_dict` may be a list of the ranks', in order. `tables` says where each id table goes,
    such as `{"age": model.contexts.weight[:10]}`, or None to leave one out. A table of actions or
    ratings goes to `model.actions` by itself, and dynamic ones are for `load_embeddings`.
    A mismatch raises and changes nothing. This is unverified against a real checkpoint.
    """
    ranks = [state_dict] if isinstance(state_dict, Mapping) else state_dict
    at_least("the number of state_dicts", len(ranks), 1)
    config: Any = model.stack.layers[0].config
    given = _joined([_unwrapped(state) for state in ranks], config.heads * config.v_width)
    stored = {key: given.pop(key) for key in list(given) if key.startswith(_TABLES)}
    copies = list(_table_copies(model, stored, tables or {}))
    parallel = any(key.endswith("._linear_uvqk.weight") for key in given)
    ours = {k: x for k, x in model.state_dict().items() if k.startswith(tuple(_PREFIXES))}
    names = {_their_key(key, parallel): key for key in ours}
    require_keys(given, names)
    for theirs, key in names.items():
        transposed = parallel and key.endswith(("uvqk_weight", "output_weight"))
        require_shape(theirs, given[theirs], ours[key].T if transposed else ours[key])
        tensor = given[theirs].T if transposed else given[theirs]
        if parallel and key.endswith(("uvqk_weight", "uvqk_bias")):
            tensor = tensor.unflatten(-1, (config.heads, 4, -1)).transpose(-3, -2).flatten(-3)
        copies.append((ours[key], tensor))
    with torch.no_grad():
        for own, tensor in copies:
            own.copy_(tensor)


def _unwrapped(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    kept = (key for key in state if not key.endswith("._extra_state"))
    return {re.sub(r"^((module|_dmp_wrapped_module)\.)+", "", key): state[key] for key in kept}


def _joined(ranks: list[dict[str, Tensor]], inner: int) -> dict[str, Tensor]:
    """The first tensor-parallel group's shards. `inner` is the whole input of a projection."""
    first = ranks[0]
    for key in (key for key in first if key.endswith("._linear_proj.weight")):
        count = inner // max(first[key].shape[-1], 1)
        if count > len(ranks):
            raise ArgumentError(
                f"{key} is one of {count} tensor-parallel shards; pass a list of the state_dicts "
                f"of ranks 0 to {count - 1}"
            )
        for other in ranks[1:count]:
            require_keys(other, first)
        axes = {key: n for key in first for end, n in _SHARDED.items() if key.endswith(end)}
        parts = {key: [state[key] for state in ranks[: max(count, 1)]] for key in axes}
        for key, shards in parts.items():
            for shard in shards[1:]:
                require_shape(key, shard, shards[0])
                if key.endswith("weight") and torch.equal(shard, shards[0]):
                    raise ArgumentError(f"{key} is the same in two ranks, so they are no shards")
        return first | {key: torch.cat(parts[key], axis) for key, axis in axes.items()}
    return first


def _table_copies(
    model: HSTURanker, stored: dict[str, Any], tables: Mapping[str, Tensor | None]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Data-parallel tables lie flat in one tensor, whose key joins their names with slashes."""
    unused = set(tables)
    for key, x in stored.items():
        found = re.fullmatch(r".*\.embeddings\.(.+)(_weights|\.weight)", key)
        names = found[1].split("/") if found else [key]
        unused -= set(names)
        if found and found[2] == ".weight" and names[0] not in tables and x.shape[-1] == 1:
            continue  # What DynamicEmb leaves in place of a table.
        guesses = [name for name in names if re.search("^act|action|rating", name)]
        actions = getattr(model.actions, "weight", None)
        is_free = actions is not None and all(x is not actions for x in tables.values())
        places: dict[str, Any] = {guesses[0]: actions} if is_free and len(guesses) == 1 else {}
        places = {name: own for name, own in (places | dict(tables)).items() if name in names}
        if missing := [name for name in names if name not in places]:
            raise ArgumentError(f"state_dict has {key}; say in tables= where {missing[0]!r} goes")
        if all(own is None for own in places.values()):
            continue
        sizes = [-1 if (own := places[name]) is None else own.numel() for name in names]
        rest = math.prod(x.shape) - sum(size for size in sizes if size > 0)
        if type(x) not in _torch.PLAIN_TENSORS or sizes.count(-1) != (rest > 0) or rest < 0:
            raise ArgumentError(
                f"{key} has shape {list(x.shape)}, but must be a plain tensor of the elements "
                f"{dict(zip(names, sizes, strict=True))}, of which at most one may be left out"
            )
        parts = x.flatten().split([rest if size < 0 else size for size in sizes])
        for name, part in zip(names, parts, strict=True):
            if (own := places[name]) is not None:
                yield own, part.view(own.shape)
    if unused:
        raise ArgumentError(f"tables names {min(unused)!r}, which state_dict lacks")


def _their_key(key: str, parallel: bool) -> str:
    prefix = next(prefix for prefix in _PREFIXES if key.startswith(prefix))
    key = _PREFIXES[prefix] + key.removeprefix(prefix)
    owner, _, name = key.rpartition(".")
    return f"{owner}.{_LAYER_KEYS[name][parallel]}" if name in _LAYER_KEYS else key

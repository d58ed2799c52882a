"""Readies new weights for a loaded package."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opsreg.errors import ArgumentError, PackageError
from opsreg.export.manifest import Weight
from opsreg.registry.call import dtype_name


def require_mapping(state: object) -> None:
    if not isinstance(state, Mapping):
        raise ArgumentError(f"state_dict is of type {type(state).__name__}, but must be a mapping")


def staged(
    state: Mapping[str, Tensor],
    weights: Sequence[Weight],
    held: Collection[str],
    device: torch.device,
) -> dict[str, Tensor]:
    """Copies of those that the package holds, in its dtype and layout, as it takes raw storages."""
    # A package of format 2 has its tables among the weights.
    tables = [w.name.removesuffix("format") for w in weights if w.name.endswith("store.format")]
    absent = tuple(p for p in tables if not any(str(name).startswith(p) for name in state))
    _check(state, weights := [w for w in weights if not w.name.startswith(absent)])
    reached = {w.tied_to or w.name for w in weights if w.name in held}
    if folded := [w.name for w in weights if w.used and (w.tied_to or w.name) not in reached]:
        raise PackageError(f"{_listed(folded)} was compiled into the code; package the model again")
    copies = {}
    for w in (w for w in weights if w.name in held and w.name in state):
        room = torch.empty_strided(w.shape, w.strides, dtype=getattr(torch, w.dtype), device=device)
        copies[w.name] = room.copy_(state[w.name].detach())
    return copies


def _check(state: Mapping[str, Tensor], weights: Sequence[Weight]) -> None:
    names = {w.name for w in weights}
    if missing := [w.name for w in weights if w.used and w.name not in state]:
        raise ArgumentError(f"state_dict lacks {_listed(missing)}")
    if extra := [str(name) for name in state if name not in names]:
        raise ArgumentError(f"state_dict has {_listed(extra)}, which the package lacks")
    for w in (w for w in weights if w.name in state):
        x = state[w.name]
        if not isinstance(x, Tensor) or x.is_meta:
            raise ArgumentError(f"{w.name} must be a Tensor with data")
        if x.shape != w.shape:
            raise ArgumentError(f"{w.name} has shape {list(x.shape)}, but must be {list(w.shape)}")
        if _kind(x.dtype) != _kind(getattr(torch, w.dtype)):
            raise ArgumentError(f"{w.name} is {dtype_name(x.dtype)}, but must be {w.dtype}")
        if w.tied_to and w.tied_to in state and not torch.equal(x, state[w.tied_to].to(x)):
            raise ArgumentError(f"{w.name} differs from {w.tied_to}, but the package ties them")


def _kind(dtype: torch.dtype) -> Any:
    """Floats of 16 bits or more are cast to one another. Anything else would need its scale."""
    return float if dtype.is_floating_point and dtype.itemsize > 1 else dtype


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")

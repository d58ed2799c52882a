"""Lets `load_state_dict` take other models' names for the same parameters."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn


class Aliased(nn.Module):
    aliases: ClassVar[Mapping[tuple[str, ...], str]] = {}
    """Others' layers, stacked if several, and ours that they are."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for theirs, ours in self.aliases.items():
            for kind in ("weight", "bias"):
                keys, own = [f"{prefix}{name}.{kind}" for name in theirs], f"{prefix}{ours}.{kind}"
                parts = [state.get(key) for key in keys]
                # Whatever does not fit keeps its name, which torch then reports.
                if own not in state and _can_stack(parts):
                    given = [state.pop(key) for key in keys]
                    state[own] = given[0] if len(given) == 1 else torch.cat(given)
        super()._load_from_state_dict(state, prefix, *rest)


def _can_stack(parts: list[Any]) -> bool:
    return all(isinstance(x, Tensor) and x.ndim and x.shape == parts[0].shape for x in parts)

"""The entries of a store's `state_dict`, and the check of stored ones."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from opsreg.errors import ArgumentError
from opsreg.nn.embedding.settings import Settings

FORMAT = 1
"""Of these entries, the hash and the layout."""

BY_BUCKET = ("ids", "tags", "scores", "losses", "weight", "state")
NAMES = ("format", "names", "seed", "lookups", "steps", "offsets", *BY_BUCKET)


def checked_buckets(
    given: Mapping[str, Any], own: Mapping[str, Tensor], prefix: str, settings: Settings
) -> tuple[int, ...]:
    """The buckets of each stored table, if all entries suit a store that holds `own`."""
    if isinstance(version := given.get("format"), Tensor) and version.tolist() != FORMAT:
        raise ArgumentError(
            f"{prefix}format is {version.tolist()}, but this opsreg reads {FORMAT}; upgrade it"
        )
    if ("state" in given) != ("state" in own):
        has = "has" if "state" in given else "lacks"
        raise ArgumentError(
            f"state_dict {has} {prefix}state, so was not made with {settings.optimizer}"
        )

    def expect(name: str, shape: list[int], why: str) -> None:
        x, like = given.get(name), own[name]
        if not isinstance(x, Tensor):
            raise ArgumentError(f"state_dict lacks the tensor {prefix}{name}")
        if list(x.shape) != shape:
            raise ArgumentError(
                f"{prefix}{name} has shape {list(x.shape)}, but {why} needs {shape}"
            )
        is_wider = (x.dtype, like.dtype) == (torch.int32, torch.int16)  # As a sharded store's tags.
        is_float = x.is_floating_point() and like.is_floating_point()
        if x.dtype != like.dtype and not (is_float or is_wider):
            raise ArgumentError(f"{prefix}{name} is {x.dtype}, but must be {like.dtype}")

    tables = f"a store of {', '.join(map(str, settings.max_capacities))}"
    for name in (name for name in own if name not in BY_BUCKET):
        expect(name, list(own[name].shape), tables)
    if given["names"].tolist() != own["names"].tolist():
        raise ArgumentError(f"{prefix}names shows that this is not {tables}, in that order")
    buckets = tuple(given["offsets"].diff().tolist())
    if min(buckets) < 1:
        raise ArgumentError(f"{prefix}offsets is {given['offsets'].tolist()}, but must rise")
    rows = f"dim {settings.dim} with {settings.optimizer}"
    for name in (name for name in own if name in BY_BUCKET):
        expect(name, [sum(buckets), *own[name].shape[1:]], rows)
    return buckets

"""The entries of a store's `state_dict`, and the check of stored ones."""

import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opsreg.errors import ArgumentError
from opsreg.nn.embedding import layout
from opsreg.nn.embedding.settings import EVICTIONS, Settings
from opsreg.ops.expect import at_least

FORMAT = 2
"""Of these entries, the hash and the layout."""

BY_BUCKET = ("ids", "tags", "scores", "rows", "losses")
BY_ROW = ("weight", "state")
CLOCKS = ("seed", "lookups", "steps")
NAMES = ("format", "names", "eviction", "rates", *CLOCKS, "offsets", *BY_BUCKET, *BY_ROW)
_SINCE_FORMAT_2 = ("eviction", "rates", "rows")


def describing(settings: Settings, lr: float, device: torch.device) -> dict[str, Tensor]:
    """The entries that hold the options."""
    s = settings
    names = [zlib.crc32(str(name).encode()) for name in s.max_capacities]
    integers = {"format": FORMAT, "names": names, "eviction": EVICTIONS.index(s.eviction)}
    rates = torch.tensor([lr, s.eps, *s.betas, s.bound], dtype=torch.float64, device=device)
    return {name: torch.tensor(x, device=device) for name, x in integers.items()} | {"rates": rates}


def options_in(
    given: Mapping[str, Tensor], settings: Settings, lr: float
) -> tuple[Settings, float]:
    """Those stored, in place of these. Format 1 has none."""
    if "rates" not in given:
        return settings, lr
    lr, eps, *betas, bound = given["rates"].tolist()
    at_least("the stored lr", lr, 0)
    eviction: Any = dict(enumerate(EVICTIONS)).get(number := int(given["eviction"]), number)
    return replace(settings, eviction=eviction, eps=eps, betas=tuple(betas), init_bound=bound), lr  # type: ignore[arg-type]


def checked_buckets(
    given: Mapping[str, Any], own: Mapping[str, Tensor], prefix: str, settings: Settings
) -> tuple[int, ...]:
    """The buckets of each stored table, if all entries suit a store that holds `own`."""
    version = given["format"].tolist() if isinstance(given.get("format"), Tensor) else FORMAT
    if version not in (1, FORMAT):
        raise ArgumentError(
            f"{prefix}format is {version}, but this opsreg reads up to {FORMAT}; upgrade it"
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

    names = [name for name in own if version > 1 or name not in _SINCE_FORMAT_2]
    tables = f"a store of {', '.join(map(str, settings.max_capacities))}"
    for name in (name for name in names if name not in BY_BUCKET + BY_ROW):
        expect(name, list(own[name].shape), tables)
    if given["names"].tolist() != own["names"].tolist():
        raise ArgumentError(f"{prefix}names shows that this is not {tables}, in that order")
    buckets = tuple(given["offsets"].diff().tolist())
    if min(buckets) < 1:
        raise ArgumentError(f"{prefix}offsets is {given['offsets'].tolist()}, but must rise")
    # In format 1 each slot is a row. In format 2 their number depends on the world size.
    rows = [*getattr(given.get("weight"), "shape", ())[:1]]
    rows = rows if version > 1 else [sum(buckets), layout.BUCKET]
    why = f"dim {settings.dim} with {settings.optimizer}"
    for name in (name for name in names if name in BY_BUCKET + BY_ROW):
        expect(name, [*(rows if name in BY_ROW else [sum(buckets)]), *own[name].shape[1:]], why)
    return buckets

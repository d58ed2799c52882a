"""The entries of a store's `state_dict`, and the check of stored ones."""

import zlib
from collections.abc import Mapping, Sequence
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
BY_ROW = ("weight", "state", "last_steps")
BY_COUNTER = ("waiting_ids", "waiting_tags", "waiting_scores")
CLOCKS = ("seed", "lookups", "steps")
OPTIONS = ("admit_after", "max_age")
"""Each is stored only where it is in use, and with it its tensors."""
SHARDED = (*BY_BUCKET, *BY_ROW, *BY_COUNTER)
NAMES = ("format", "names", "eviction", "rates", *OPTIONS, *CLOCKS, "offsets", *SHARDED)
_OF_OPTIONS = (*OPTIONS, "last_steps", *BY_COUNTER)
_SINCE_FORMAT_2 = ("eviction", "rates", "rows")


def describing(settings: Settings, lr: float, device: torch.device) -> dict[str, Tensor]:
    """The entries that hold the options."""
    s = settings
    names = [zlib.crc32(str(name).encode()) for name in s.max_capacities]
    integers = {"format": FORMAT, "names": names, "eviction": EVICTIONS.index(s.eviction)}
    integers |= {"admit_after": s.admit_after} if s.admit_after > 1 else {}
    integers |= {"max_age": s.max_age} if s.max_age else {}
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
    options: dict[str, Any] = {name: int(given[name]) for name in OPTIONS if name in given}
    if "admit_after" in given:
        options["admission_capacity"] = layout.capacity_of(len(given["waiting_ids"]))
    settings = replace(settings, **options)
    return replace(settings, eviction=eviction, eps=eps, betas=tuple(betas), init_bound=bound), lr  # type: ignore[arg-type]


def checked_buckets(
    given: Mapping[str, Any], own: Mapping[str, Tensor], prefix: str, settings: Settings
) -> tuple[int, ...]:
    """The buckets of each stored table, if all entries suit a store that holds `own`."""
    version = given["format"].tolist() if isinstance(given.get("format"), Tensor) else FORMAT
    _require_known_format(version, prefix)
    if ("state" in given) != ("state" in own):
        has = "has" if "state" in given else "lacks"
        raise ArgumentError(
            f"state_dict {has} {prefix}state, so was not made with {settings.optimizer}"
        )

    def expect(name: str, shape: list[int], why: str, like: Tensor | None = None) -> None:
        x, like = given.get(name), own[name] if like is None else like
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
    names = [name for name in names if name not in _OF_OPTIONS]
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
    if given.keys() & {"max_age", "last_steps"}:
        expect("max_age", [], "an age", own["steps"])
        expect("last_steps", rows, "an age for each row", own["rows"])
    if given.keys() & {"admit_after", *BY_COUNTER}:
        expect("admit_after", [], "a count", own["steps"])
        count = sum(getattr(given.get("waiting_ids"), "shape", ())[:1])
        shape = [layout.buckets_for(layout.capacity_of(count)), layout.BUCKET]
        for name in BY_COUNTER:
            expect(name, shape, "admission", own[name.removeprefix("waiting_")])
    return buckets


def contents(
    given: Mapping[str, Any], prefix: str, names: Sequence[int], dim: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Of each id in stored tables: its table, the id, its score and its row of `weight`."""

    def whole(name: str) -> Tensor:
        if type(given.get(name)) is not Tensor or given[name].is_meta:
            raise ArgumentError(f"state_dict lacks the whole tensor {prefix}{name}")
        return given[name]

    _require_known_format(version := int(whole("format")), prefix)
    for name in CLOCKS:
        whole(name)
    if (whole("names").tolist(), whole("weight").shape[-1]) != (list(names), dim):
        raise ArgumentError(f"{prefix}names or the width of {prefix}weight is another table's")
    place = whole("tags").nonzero(as_tuple=True)
    tables = layout.tables_of_buckets(whole("offsets").diff().tolist(), place[0].device)
    rows = whole("rows")[place].long() if version > 1 else place[0] * layout.BUCKET + place[1]
    if ((rows < 0) | (rows >= given["weight"].shape[:-1].numel())).any():
        raise ArgumentError(f"{prefix}rows is damaged: it repeats a row or names none")
    return tables[place[0]], whole("ids")[place], whole("scores")[place], rows


def _require_known_format(version: Any, prefix: str) -> None:
    if version not in (1, FORMAT):
        raise ArgumentError(
            f"{prefix}format is {version}, but this opsreg reads up to {FORMAT}; upgrade it"
        )

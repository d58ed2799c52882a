"""What a package needs of its machine and its inputs, kept as JSON inside the `.pt2`."""

import json
import math
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from opsreg.errors import PackageError
from opsreg.export.manifest import archive
from opsreg.export.manifest.conditions import Condition
from opsreg.export.manifest.rules import Part, Rule
from opsreg.export.manifest.sizes import Size

FORMAT, OLDEST_FORMAT = 4, 2
"""In format 2 a dynamic table is among the weights, at a fixed size. 4 adds keys and `joinable`."""

Shape = tuple[Size | None, ...]
"""None for a size that is not linear in the symbols."""


@dataclass(frozen=True)
class Input:
    name: str
    dtype: str | None = None
    """None for an input that is no tensor, whose `value` was compiled in."""
    device: str | None = None
    shape: Shape = ()
    written: bool = False
    value: Any = None
    role: str | None = None
    keys: tuple[str, ...] = ()
    """Of the `KeyedJaggedTensor` that it is a part of."""


@dataclass(frozen=True)
class Output:
    name: str
    dtype: str | None
    shape: Shape


@dataclass(frozen=True, order=True)
class Route:
    op: str
    route: str
    reason: str


@dataclass(frozen=True)
class Weight:
    """An entry of the model's `state_dict`."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    used: bool
    tied_to: str | None
    """An earlier entry that is the same tensor."""


@dataclass(frozen=True)
class Table:
    """The store of a `DynamicEmbedding`, or of a collection's tables of one width."""

    prefixes: tuple[str, ...]
    """Of its keys in the model's `state_dict`, wherever the model holds it."""
    names: tuple[int, ...]
    """A CRC-32 of each table's name."""
    seed: int
    version: int
    digest: int
    dtype: str
    dim: int
    size: int
    ids: tuple[str, int]
    """The archive's entry and the offset in it of int64 [2, size]: the ids, and their tables."""
    rows: tuple[str, int]
    is_embedded: bool
    """Whether the compiled code has it too, so that stock PyTorch needs nothing else."""


@dataclass(frozen=True)
class Manifest:
    format: int
    torch_version: str
    processor: str
    cpu_capability: str
    gpu: str | None
    inputs: tuple[Input, ...]
    ranges: dict[str, tuple[int, int | None]]
    outputs: tuple[Output, ...] = ()
    conditions: tuple[Condition, ...] = ()
    rules: tuple[Rule, ...] = ()
    routes: tuple[Route, ...] = ()
    weights: tuple[Weight, ...] = ()
    tables: tuple[Table, ...] = ()
    capturable: bool = False
    """Whether the inputs' sizes decide every launch, so that a CUDA graph can replay them."""
    paddable: tuple[str, ...] = ()
    epsilon: float | None = None
    """Of the lowest precision that it computes in."""
    repeatable: bool = False
    """Whether a second call changes no result, and nothing in the inputs that it writes to."""
    joinable: bool = False
    """Whether requests that are joined along their first axes each get their own results."""
    verified: tuple[dict[str, int], ...] = ()
    checksum: str = ""

    @property
    def tensors(self) -> list[Input]:
        return [item for item in self.inputs if item.dtype]

    def as_json(self) -> dict[str, Any]:
        fields = asdict(self)
        for item in fields["inputs"]:
            if isinstance(item["value"], float) and not math.isfinite(item["value"]):
                item["value"] = {"float": repr(item["value"])}  # JSON has no such number.
        return json.loads(json.dumps({"format": self.format, "checksum": self.checksum} | fields))


def read(path: str | os.PathLike[str]) -> Manifest:
    """Reads no code and unpickles nothing. It does not test the checksum."""
    text = archive.manifest_text(Path(path))
    try:
        fields = json.loads(text)
        if type(version := fields["format"]) is not int or version < OLDEST_FORMAT:
            raise ValueError(f"its format is {version!r}")
        if version > FORMAT:
            raise PackageError(
                f"{path} has format {version}, but this opsreg reads up to {FORMAT}; upgrade"
            )
        if not isinstance(fields.get("checksum"), str):
            raise ValueError("it has no checksum")
        return _manifest(**fields)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise PackageError(f"{path} is damaged, or is no package: {error}") from error


def _manifest(**fields: Any) -> Manifest:
    readers: dict[str, Any] = {
        "inputs": _input,
        "outputs": lambda shape, **rest: Output(shape=_shape(shape), **rest),
        "conditions": Condition,
        "rules": _rule,
        "routes": Route,
        "weights": _weight,
        "tables": _table,
        "verified": dict,
    }
    for key, reader in readers.items():
        if key in fields:
            fields[key] = tuple(reader(**item) for item in fields[key])
    fields["ranges"] = {symbol: (low, high) for symbol, (low, high) in fields["ranges"].items()}
    fields["paddable"] = tuple(fields.get("paddable", ()))
    return Manifest(**fields)


def _shape(sizes: list[Any]) -> Shape:
    return tuple(size and Size(**size) for size in sizes)


def _input(shape: list[Any], value: Any, keys: Any = (), **rest: Any) -> Input:
    value = float(value["float"]) if isinstance(value, dict) else value
    return Input(shape=_shape(shape), value=value, keys=tuple(keys), **rest)


def _rule(terms: list[Any], limit: dict[str, Any], **rest: Any) -> Rule:
    parts = tuple((Part(**part), factor) for part, factor in terms)
    return Rule(parts, limit=Size(**limit), **rest)


def _weight(shape: list[int], strides: list[int], **rest: Any) -> Weight:
    return Weight(shape=tuple(shape), strides=tuple(strides), **rest)


def _table(**fields: Any) -> Table:
    fields |= {key: tuple(fields[key]) for key in ("prefixes", "names", "ids", "rows")}
    return Table(**fields)

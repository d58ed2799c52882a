"""Tuning tables: the configuration of each kernel, by architecture, precision and widths.

The user's table overrides the one that ships with the kernel, entry by entry. What neither has
takes a default that fits the card. A key never holds a batch size or a token count.
"""

import functools
import itertools
import json
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opsreg import _files
from opsreg.errors import TuningError
from opsreg.launching import replay
from opsreg.targets import Target

FORMAT = 2
SHIPPED = Path(__file__).with_name("tuned.json")
_LARGEST = 2**24
_KEY_VALUE = r"(\d+|True|False|16-bit|tf32|float32)"
_IN_FORMAT_1 = "grouped_mm.", "hstu_", "jagged_", "linear_silu", "paged_", "pair_", "triangle_"
_RENAMED = {"held": "BLOCK_M", "rows": "BLOCK_M", "step": "BLOCK_N", "columns": "BLOCK_N"}
_RENAMED |= {"depth": "BLOCK_K", "pixels": "BLOCK_P", "channels": "BLOCK_C", "group": "GROUP"}
_RENAMED |= {"elements": "BLOCK_SIZE", "peel": "PEEL", "tma": "TMA", "warps": "num_warps"}
_RENAMED |= {"stages": "num_stages", "programs": "programs_per_sm"}

Config = Mapping[str, int]
Table = dict[str, dict[str, dict[str, Config]]]
"""By architecture, kernel and key."""
Chooser = Callable[["Tunable", Mapping[str, Any]], Config | None]

TUNABLES: dict[str, "Tunable"] = {}


class _State(threading.local):
    chooser: Chooser | None = None


_state = _State()


@dataclass(frozen=True, eq=False)
class Tunable:
    """A kernel's search space.

    `default` takes the target and `worth_trying` a configuration, then the fields named in `key`.
    """

    name: str
    kernel: Any
    key: tuple[str, ...]
    space: Mapping[str, tuple[int, ...]]
    default: Callable[..., Config]
    worth_trying: Callable[..., bool] = lambda config, **key: True
    table: Path | None = SHIPPED
    """The one that ships with the kernel."""

    def __post_init__(self) -> None:
        TUNABLES[self.name] = self

    def choose(self, target: Target, **key: Any) -> Config:
        forced = _state.chooser and _state.chooser(self, key)
        return forced or self.look_up(target, **key)

    def look_up(self, target: Target, **key: Any) -> Config:
        return _look_up(self, target, tuple(key.items()))

    def candidates(self, key: Mapping[str, Any]) -> list[Config]:
        products = itertools.product(*self.space.values())
        configs = (dict(zip(self.space, values, strict=True)) for values in products)
        return [config for config in configs if self.worth_trying(config, **key)]


@contextmanager
def choosing(chooser: Chooser) -> Iterator[None]:
    """Asks `chooser` first, on this thread."""
    before, _state.chooser = _state.chooser, chooser
    try:
        with replay.suspended():
            yield
    finally:
        _state.chooser = before


def key_text(key: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in key.items())


def users_path() -> Path:
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(os.environ.get("OPSREG_TUNING") or Path(folder, "opsreg", "tuning.json"))


@functools.cache
def contents() -> dict[Path, bytes]:
    """Our own table and the user's, if there is one. A process reads them once."""
    in_use = os.environ.get("OPSREG_TUNING") or os.path.exists(users_path())
    return {path: _read_bytes(path) for path in [SHIPPED, *([users_path()] if in_use else [])]}


def forget() -> None:
    for cached in (contents, _tables, _look_up):
        cached.cache_clear()
    replay.forget()


def read(path: Path) -> Table:
    return _parse(path, _read_bytes(path))


def write(path: Path, table: Table) -> None:
    """With a line for each entry. On failure the old file stays."""

    def nested(mapping: Mapping[str, Any], depth: int) -> str:
        if depth == 4 or not mapping:
            return json.dumps(mapping)
        indent = "\n" + " " * 2 * depth
        items = (
            f"{indent}  {json.dumps(k)}: {nested(v, depth + 1)}" for k, v in sorted(mapping.items())
        )
        return "{" + ",".join(items) + indent + "}"

    text = f'{{\n  "format": {FORMAT},\n  "targets": {nested(table, 1)}\n}}\n'
    _files.write(path, text, "the tuning table", TuningError)
    forget()


@functools.cache
def _look_up(tunable: Tunable, target: Target, key: tuple[tuple[str, Any], ...]) -> Config:
    config = tunable.default(target, **dict(key))
    ours, *users = _tables(len(TUNABLES))
    is_apart = tunable.table not in (None, SHIPPED) and os.path.exists(tunable.table or "")
    for table in (read(tunable.table) if is_apart else ours, *users):  # type: ignore[arg-type]
        config = {
            **config,
            **table.get(target.name, {}).get(tunable.name, {}).get(key_text(dict(key)), {}),
        }
    return config


@functools.cache
def _tables(kernels: int) -> list[Table]:
    """Checked again whenever more kernels have been imported."""
    return [_parse(path, data) for path, data in contents().items()]


def _read_bytes(path: Path) -> bytes:
    return _files.read(path, _LARGEST, "the tuning table", TuningError)


def _parse(path: Path, data: bytes) -> Table:
    try:
        fields = _mapping("the file", json.loads(data))
        if (version := fields.get("format")) not in (1, FORMAT):
            raise ValueError(f"its format is {version}, but this opsreg reads 1 and {FORMAT}")
        for target, kernels in _mapping('"targets"', fields.get("targets")).items():
            if not (target.startswith("sm") and target[2:].isdigit()):
                raise ValueError(f"the target is {target!r}, but must be like 'sm90'")
            for name, entries in _mapping(target, kernels).items():
                kernels[name] = entries if version == FORMAT else _migrated(name, entries)
                _check_entries(name, kernels[name])
    except (ValueError, RecursionError) as error:
        raise TuningError(
            f"the tuning table {path} cannot be used: {error}. Mend it, or remove it and run "
            "`opsreg tune` again"
        ) from None
    return fields["targets"]


def _migrated(name: str, entries: Any) -> Any:
    """From format 1, which had other names for the settings of opsreg's own kernels."""
    if not name.startswith(_IN_FORMAT_1):
        return entries
    names = dict(_RENAMED)
    if name.endswith(".grad_kv"):
        names |= {"held": "BLOCK_N", "step": "BLOCK_M"}
    if name.startswith("pair_bias"):
        names |= {"columns": "BLOCK_C"}
    return {
        key: {names.get(n, n): x for n, x in _mapping(f"{name} for {key}", c).items() if n != "lag"}
        for key, c in _mapping(name, entries).items()
    }


def _check_entries(name: str, entries: Any) -> None:
    if name not in TUNABLES:  # It may be of a module that this process does not import.
        return
    space = TUNABLES[name].space
    form = key_text(dict.fromkeys(TUNABLES[name].key, "..."))
    value_form = _KEY_VALUE if TUNABLES[name].table == SHIPPED else r"\S+"
    for key, config in _mapping(name, entries).items():
        if not re.fullmatch(form.replace("...", value_form), key):
            raise ValueError(f"{name} has the key {key!r}, but its keys are like {form!r}")
        for setting, value in _mapping(f"{name} for {key}", config).items():
            if setting not in space:
                raise ValueError(f"{name} has {setting!r}, but takes only {', '.join(space)}")
            if not any(type(value) is type(x) and value == x for x in space[setting]):
                raise ValueError(
                    f"{name} for {key} has {setting} {value!r}, but needs one of {space[setting]}"
                )


def _mapping(what: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{what} holds {type(value).__name__}, but must hold an object")
    return value

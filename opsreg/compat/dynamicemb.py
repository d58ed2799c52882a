"""Reads and writes the dumps of NVIDIA's DynamicEmb."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from opsreg import _files
from opsreg.errors import ArgumentError
from opsreg.nn import DynamicEmbedding, DynamicEmbeddingCollection
from opsreg.nn.embedding.batches import in_parts
from opsreg.nn.embedding.storage import Rows
from opsreg.nn.embedding.store import Store
from opsreg.nn.embedding.tables import Tables

Module = DynamicEmbedding | DynamicEmbeddingCollection

_FILE = re.compile(r"(.+)_emb_(keys|values|scores|opt_values)\.rank_(\d+)\.world_size_(\d+)")
_OPTIMIZERS = {"sgd": "sgd", "adam": "adam", "rowwise_adagrad": "exact_row_wise_adagrad"}
_EVICTIONS = {"recency": "KLru", "frequency": "KLfu", "step": "KCustomized", "score": "KCustomized"}
_THEIR_EVICTIONS = {"KLru": "lru|timestamp", "KLfu": "lfu", "KCustomized": "customized|step"}
_RESERVED = range(-4, 0)
_LARGEST_SETTINGS, _HOST = 1 << 20, torch.device("cpu")
_DISTRIBUTIONS = ("roundrobin", "hash_roundrobin", "continuous")
_LEAST_TIME = 1 << 32
"""Of the device's clock, in nanoseconds. No count comes near it."""


def dump_embeddings(module: Module, folder: str | os.PathLike[str], *, name: str = "table") -> None:
    """Writes each table's files, and overwrites none. `name` is a `DynamicEmbedding`'s.

    Every rank of a sharded table calls it. Rank r of W writes the ids that are r modulo W.
    """
    folder, store = Path(folder), module.settled()
    held = {part: part.settled().held() for part in module.parts()}
    reserved = (
        ((x.ids >= _RESERVED.start) & (x.ids < _RESERVED.stop)).sum() for x in held.values()
    )
    if store.total(int(sum(reserved))):
        raise ArgumentError(
            "a table holds an id from -4 to -1, which DynamicEmb reserves; erase it"
        )
    names = [table for part in held for table in _names(part, name)]
    if store.total(sum(table in names for table, *_ in _listing(folder))):
        raise ArgumentError(f"{folder} already holds a dump of {', '.join(names)}; remove it")
    held = {part: part.store.sent(x, x.ids % store.ranks, _HOST) for part, x in held.items()}
    written: list[Path] = []
    failure: object = None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for part, rows in held.items():
            _dump(part, rows, folder, _names(part, name), written)
    except (OSError, ArgumentError) as error:
        failure = getattr(error, "strerror", None) or error
    if store.total(failure is not None):  # Otherwise every rank's files are there by now.
        for path in written:
            with suppress(OSError):
                path.unlink()
        raise ArgumentError(f"{folder} cannot be written: {failure or 'another rank failed'}")


def _dump(part: Tables, rows: Rows, folder: Path, names: list[str], written: list[Path]) -> None:
    store = part.store
    for number, table in enumerate(names):
        own = (rows.tables == number).nonzero()[:, 0]
        arrays = {"values": rows.weight, "opt_values": rows.state}
        for item, x in (
            arrays | {"scores": _as_ages(store, rows.scores), "keys": rows.ids}
        ).items():
            if x is not None:
                written.append(_path(folder, table, item, store.rank, store.ranks))
                like = x[:0].float() if item in arrays else x
                in_parts(x.__getitem__, own.to(x.device), like, _HOST).numpy().tofile(written[-1])
        if store.rank == 0:
            written.append(folder / f"{table}_opt_args.json")
            text = json.dumps(_settings(part), indent=1)
            _files.write(written[-1], text, "the file", ArgumentError)


def load_embeddings(
    module: Module,
    folder: str | os.PathLike[str],
    *,
    name: str | None = None,
    with_optimizer: bool = True,
    num_embeddings: int | Mapping[str, int] | None = None,
) -> None:
    """Replaces all rows by those of a dump of any world size, or raises and changes nothing.

    `folder` is a collection's, or the one above. A `DynamicEmbedding` takes the table `name`, by
    default the only one. A dump with `dist_type="continuous"` holds no ids but each rank's own
    numbers, so it needs the `num_embeddings` that its table was made with, or each table's by name.
    """
    folder = Path(folder)
    listings = {path: list(_listing(path)) for path in (folder, *_folders_in(folder))}
    there = sorted({table for listing in listings.values() for table, *_ in listing})
    if name is None and isinstance(module, DynamicEmbedding) and len(there) != 1:
        raise ArgumentError(f"{folder} holds the tables {there}, but name must choose one")
    given = folder, listings, name or "".join(there), with_optimizer, num_embeddings
    for load in [_prepared(part, *given) for part in module.parts()]:
        load()


def _prepared(
    module: Tables, folder: Path, listings: Mapping[Path, list[Any]], name: str,
    with_optimizer: bool, num_embeddings: int | Mapping[str, int] | None,
) -> Callable[[], None]:  # fmt: skip
    """Reads the tables of one store, and gives what puts them in."""
    store = module.store
    parts, clocks = [], {"iters": [0], "step_score": [int(store.lookups)]}
    for number, table in enumerate(_names(module, name)):
        homes = [path for path, listing in listings.items() if any(x[0] == table for x in listing)]
        if len(homes) > 1 and folder not in homes:
            raise ArgumentError(f"{homes[0]} and {homes[1]} both hold {table!r}; name one of them")
        home = homes[0] if homes else folder
        sizes = sorted({ranks for other, _, ranks in listings[home] if other == table})
        if len(sizes) != 1 or sizes[0] == 0:
            raise ArgumentError(
                f"{home} must hold one dump of {table!r}, but has those of world sizes {sizes}"
            )
        has_state = with_optimizer and any(x[:2] == (table, "opt_values") for x in listings[home])
        settings = _read_settings(path := home / f"{table}_opt_args.json", store, has_state)
        clocks["iters"] += [settings.get("iters") or 0] if has_state else []
        clocks["step_score"].append(settings.get("step_score") or 0)
        block = None
        if settings.get("dist_type") == "continuous" and sizes[0] > 1:
            is_each = isinstance(num_embeddings, Mapping)
            count: Any = num_embeddings.get(table) if is_each else num_embeddings  # type: ignore[union-attr]
            if not (isinstance(count, Integral) and int(count) > 0):
                raise ArgumentError(
                    f"{path} has dist_type 'continuous', whose keys are local to their ranks; "
                    f"pass the num_embeddings that {table!r} was made with"
                )
            block = -(-int(count) // sizes[0])
        parts.append(_read_table(home, table, sizes[0], number, store, has_state, block))

    rows = Rows(*(None if xs[0] is None else torch.cat(xs) for xs in zip(*parts, strict=True)))  # type: ignore[arg-type]
    lookups = int(store.lookups)
    if store.settings.eviction == "step":
        lookups = max(*clocks["step_score"], *(int(p.scores.max()) for p in parts if len(p.ids)), 0)
    buckets = store.buckets_to_hold([len(part.ids) for part in parts], str(folder))
    own = rows.mapped(
        lambda x: x[store.rank :: store.ranks].to(store.ids.device if x.ndim == 1 else _HOST)
    )
    own = own._replace(scores=_as_ages(store, own.scores))

    def load() -> None:
        store.refill(buckets, own, [[0, 0]] * len(buckets), str(folder))
        module.trainer.forget()
        store.lookups.fill_(lookups)
        store.steps.fill_(max(clocks["iters"]))

    return load


def _names(module: Tables, name: str) -> list[str]:
    is_one = isinstance(module, DynamicEmbedding)
    names = [name] if is_one else list(map(str, module.store.settings.max_capacities))
    for table in names:
        if not re.fullmatch(r"[^/\\\0\n]+", table):
            raise ArgumentError(f"the table {table!r} needs a name that a file can have")
    return names


def _path(folder: Path, table: str, item: str, rank: int, ranks: int) -> Path:
    return folder / f"{table}_emb_{item}.rank_{rank}.world_size_{ranks}"


def _folders_in(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if path.is_dir())
    except OSError as error:
        raise ArgumentError(f"{folder} cannot be read: {error.strerror}") from error


def _listing(folder: Path) -> Iterator[tuple[str, str, int]]:
    """Each file's table, item and world size."""
    names = (path.name for path in folder.glob("*") if not path.name.startswith("._"))
    return ((m[1], m[2], int(m[4])) for m in map(_FILE.fullmatch, names) if m)


def _as_ages(store: Store, scores: Tensor) -> Tensor:
    """And back again. A dump has ages in place of times."""
    return store.latest_recency() - scores if store.settings.eviction == "recency" else scores


def _settings(module: Tables) -> dict[str, Any]:
    store, s = module.store, module.store.settings
    settings: dict[str, Any] = {"opt_type": _OPTIMIZERS[s.optimizer], "lr": float(module.lr)}
    if s.optimizer == "rowwise_adagrad":
        settings |= {"eps": s.eps, "initial_accumulator_value": 0.0}
    elif s.optimizer == "adam":
        settings |= {"eps": s.eps, "iters": int(store.steps), "weight_decay": 0.0}
        settings |= {"beta1": s.betas[0], "beta2": s.betas[1]}
    settings |= {"evict_strategy": f"EvictStrategy.{_EVICTIONS[s.eviction]}"}
    settings |= {"step_score": int(store.lookups) + 1} if s.eviction == "step" else {}
    return settings | {"dist_type": "roundrobin"}


def _read_settings(path: Path, store: Store, has_state: bool) -> dict[str, Any]:
    try:
        settings = json.loads(_files.read(path, _LARGEST_SETTINGS, "the file", ArgumentError))
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise ArgumentError(f"{path} is no JSON: {error}") from error
    if not isinstance(settings, dict):
        raise ArgumentError(f"{path} must hold a JSON object")
    for key in ("iters", "step_score"):
        if not (isinstance(count := settings.get(key) or 0, int) and 0 <= count < 2**53):
            raise ArgumentError(f"{path} has {key} {count!r}, but must have a count")
    if (distribution := settings.get("dist_type", "roundrobin")) not in _DISTRIBUTIONS:
        raise ArgumentError(f"{path} has dist_type {distribution!r}, not one of {_DISTRIBUTIONS}")
    ours, theirs = store.settings, settings.get("evict_strategy")
    if theirs and not re.search(_THEIR_EVICTIONS[_EVICTIONS[ours.eviction]], str(theirs).lower()):
        raise ArgumentError(f"{path} evicts by {theirs!r}, but the module by {ours.eviction!r}")
    kind = str(settings.get("opt_type", ours.optimizer))
    if has_state and re.sub("exact|_", "", kind.lower()) != ours.optimizer.replace("_", ""):
        raise ArgumentError(
            f"{path} has the optimizer {kind!r}, but the module {ours.optimizer!r}; "
            "with_optimizer=False leaves its state out"
        )
    return settings


def _read_table(
    folder: Path, table: str, ranks: int, number: int, store: Store, has_state: bool,
    block: int | None,
) -> Rows:  # fmt: skip
    """With `block`, rank r has that many ids from r · block on, and of larger ones every W-th."""
    dim, width = store.settings.dim, 0 if store.state is None else store.state.shape[1]
    parts = []
    for rank in range(ranks):
        keys, values, scores, state = (
            _path(folder, table, item, rank, ranks)
            for item in ("keys", "values", "scores", "opt_values")
        )
        ids = _read_array(keys, numpy.int64, None, [1])[:, 0]
        if block is not None:
            ids = torch.where(ids < block, rank * block + ids, ids * ranks + rank)
        may_have_two = store.settings.eviction == "frequency"
        both = _read_array(scores, numpy.int64, len(ids), [1, 2] if may_have_two else [1])
        # A time and a count come in the order that the user chose, which the dump does not say.
        is_time_last = bool((both[:, -1] > both[:, 0].clamp(_LEAST_TIME)).all())
        parts.append((
            ids,
            both[:, 0 if is_time_last else -1],
            _read_array(values, numpy.float32, len(ids), [dim]),
            _read_array(state, numpy.float32, len(ids), [width])
            if has_state and width
            else torch.zeros(len(ids), width),
        ))  # fmt: skip
    ids, ages, weight, moments = map(torch.cat, zip(*parts, strict=True))
    unique, counts = ids.unique(return_counts=True)
    if len(unique) < len(ids):
        raise ArgumentError(
            f"{folder / table}_emb_keys.* hold the key {int(unique[counts.argmax()])} twice"
        )
    return Rows(torch.full_like(ids, number), ids, ages, weight, moments if width else None)


def _read_array(path: Path, dtype: Any, rows: int | None, widths: list[int]) -> Tensor:
    """[rows, one of `widths`]. Without `rows` the file says how many."""
    try:
        size, each = path.stat().st_size, numpy.dtype(dtype).itemsize
        count = size // each if rows is None else rows
        for width in (width for width in widths if size == count * width * each):
            return torch.from_numpy(numpy.fromfile(path, dtype)).view(count, width)
    except OSError as error:
        raise ArgumentError(f"{path} cannot be read: {error.strerror}") from error
    need = f"a multiple of {each}" if rows is None else f"{rows * widths[0] * each:,}"
    why = "" if rows is None else f", for {rows:,} keys with {widths[0]} each"
    raise ArgumentError(f"{path} has {size:,} bytes, but needs {need}{why}")

"""Checkpoints through `torch.distributed.checkpoint`, which load at any world size.

The tensors are safetensors and the rest is JSON, so nothing is unpickled. Each save fills a folder
of its own, and counts only once the index names it.
"""

import hashlib
import json
import math
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar
from warnings import catch_warnings, filterwarnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict as states
from torch.optim import Optimizer

from opsreg import _files
from opsreg.distributed import values
from opsreg.distributed.exchange import rank_and_size
from opsreg.distributed.sharding import ShardedStore
from opsreg.errors import ArgumentError
from opsreg.nn import with_table_parameters
from opsreg.nn.embedding import pinned, saved
from opsreg.nn.embedding.store import Store
from opsreg.nn.embedding.tables import Tables

T = TypeVar("T")

FORMAT = 2
"""Format 1 has no `checksums`, and plain JSON for `optimizer` and `extra`."""

_INDEX, _LARGEST_INDEX = "checkpoint.json", 64 << 20
_SAVE = re.compile(r"tensors-(\d+)")
_FIELDS = {"folder": str, "shapes": dict, "optimizer": dict | None, "extra": object}


def save(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: Any = None,
) -> None:
    """Every rank calls it, with a folder that all can see. The old checkpoint goes only at the end.

    `extra` is made of numbers, strings, containers and small tensors, as a scheduler's
    `state_dict` is. Rank 0's is kept.
    """
    folder, is_first = Path(folder), rank_and_size(None)[0] == 0
    tensors = _entries(model)
    if others := [key for key, x in tensors.items() if not isinstance(x, Tensor)]:
        raise ArgumentError(f"{others[0]} is no tensor, and a checkpoint holds no pickles")
    for prefix, tables in _tables(model, tensors).items():
        _require_agreement(prefix, tables)
    plain = None if optimizer is None else _take_apart(optimizer, tensors)
    last = _SAVE.fullmatch(_read_index(folder)["folder"]) if (folder / _INDEX).exists() else None
    own = f"tensors-{int(last[1]) + 1 if last else 1}"
    shapes = {key: list(x.shape) for key, x in tensors.items()}
    index = {"format": FORMAT, "folder": own, "shapes": shapes}
    index |= _on_all_ranks(lambda: _encoded(optimizer=plain, extra=extra))[0]

    def commit() -> None:
        _files.write(folder / _INDEX, json.dumps(index), "the checkpoint", ArgumentError)

    was_there = folder.exists()
    _on_first_rank(lambda: shutil.rmtree(folder / own, ignore_errors=True))  # Of a killed save.
    try:
        with _naming(folder, "written"):
            writer = dcp.HuggingFaceStorageWriter(str(folder / own), save_distributed=True)
            dcp.save(tensors, storage_writer=writer)
        files = sorted(path.name for path in (folder / own).iterdir() if path.is_file())
        index["checksums"] = _checksums(folder / own, files, "written")
        _on_first_rank(commit)
    except Exception:
        if is_first:
            shutil.rmtree(folder / own, ignore_errors=True)
        if is_first and not was_there:
            with suppress(OSError):
                folder.rmdir()
        raise
    for old in folder.iterdir() if is_first else ():
        if _SAVE.fullmatch(old.name) and old.name != own:
            shutil.rmtree(old, ignore_errors=True)


def load(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None
) -> Any:
    """Every rank calls it. Gives what `save` took as `extra`."""
    folder = Path(folder)
    index = _read_index(folder)
    if optimizer is not None and index["optimizer"] is None:
        raise ArgumentError(f"the checkpoint {folder} was saved without an optimizer")
    stored = index.get("checksums", {})
    for name, checksum in _checksums(folder / index["folder"], list(stored), "read").items():
        if checksum != stored[name]:
            raise ArgumentError(f"the checkpoint {folder} is damaged: {name} fails its checksum")
    with _naming(folder, "read"):
        reader = dcp.HuggingFaceStorageReader(str(folder / index["folder"]))
        found: dict[str, Any] = reader.read_metadata().state_dict_metadata
    for key, shape in index["shapes"].items():
        if key not in found or sum(c.sizes.numel() for c in found[key].chunks) != math.prod(shape):
            raise ArgumentError(f"the checkpoint {folder} lacks a file with part of {key}")

    own = _entries(model)
    tables = _tables(model, own)
    tensors = _room_for_model(own, tables, found, folder)
    if optimizer is not None:
        plain = with_table_parameters({"param_groups": index["optimizer"]["groups"]}, optimizer)
        tensors |= _room_for_optimizer(optimizer, plain["param_groups"], found, folder)
    with _naming(folder, "read"):
        dcp.load(tensors, storage_reader=reader)
    for prefix, module in tables.items():
        module.store.check(_section(tensors, f"{prefix}store."), f"{prefix}store.")
    for prefix, module in tables.items():
        module.load_state_dict(_section(tensors, prefix))
    dense = {key: x for key, x in tensors.items() if not key.startswith(tuple(tables))}
    options = states.StateDictOptions(strict=False)
    states.set_model_state_dict(model, _section(dense, "model."), options=options)
    if optimizer is not None:
        state = {int(n): given for n, given in index["optimizer"]["state"].items()}
        for n, given in state.items():
            given |= _section(tensors, f"optimizer.{n}.")
        optimizer.load_state_dict(plain | {"state": state})
    return index["extra"]


def _entries(model: nn.Module) -> dict[str, Any]:
    """Under the names that they have without DDP or `torch.compile`."""
    return {f"model.{key}": x for key, x in states.get_model_state_dict(model).items()}


def _tables(model: nn.Module, entries: dict[str, Any]) -> dict[str, Tables]:
    """By their prefixes. Wrappers change a module's path, so each is known by its memory."""
    known = {m.store.seed.data_ptr(): m for m in model.modules() if isinstance(m, Tables)}
    seeds = {key: x.data_ptr() for key, x in entries.items() if key.endswith("store.seed")}
    return {key.removesuffix("store.seed"): known[x] for key, x in seeds.items() if x in known}


def _require_agreement(prefix: str, tables: Tables) -> None:
    """Of a tensor that is not sharded, any one rank's copy is saved."""
    if isinstance(tables.store, ShardedStore) or rank_and_size(None)[1] == 1:
        return
    held = (x.detach().flatten().view(torch.uint8) for x in tables.store.state_dict().values())
    digests = [hashlib.sha256(x.cpu().numpy()).digest() for x in held]
    if any(other != digests for other in _on_all_ranks(lambda: digests)):
        raise ArgumentError(
            f"{prefix}store is unsharded and differs among the ranks; "
            "call opsreg.distributed.shard(model) before it is used"
        )


def _encoded(**given: Any) -> dict[str, Any]:
    fields = {name: values.encoded(x) for name, x in given.items()}
    if len(json.dumps(fields)) > _LARGEST_INDEX * 15 // 16:
        raise ArgumentError(f"extra is over the limit of {_LARGEST_INDEX * 15 >> 24} MiB")
    return fields


def _checksums(folder: Path, names: list[str], verb: str) -> dict[str, str]:
    """The ranks share the reading."""
    rank, ranks = rank_and_size(None)

    def of(name: str) -> str:
        with _naming(folder.parent, verb), (folder / name).open("rb") as file:
            if verb == "written":
                os.fsync(file.fileno())
            return hashlib.file_digest(file, "sha256").hexdigest()

    parts = _on_all_ranks(lambda: {name: of(name) for name in names[rank::ranks]})
    return {name: checksum for part in parts for name, checksum in part.items()}


def _on_all_ranks(work: Callable[[], T]) -> list[T]:
    """Each rank's result. One's refusal is raised on all, so that none waits for it."""
    if not dist.is_initialized():
        return [work()]
    results: list[Any] = [None] * dist.get_world_size()
    try:
        own: Any = work()
    except ArgumentError as error:
        own = error
    dist.all_gather_object(results, own)
    for refusal in (x for x in results if isinstance(x, ArgumentError)):
        raise refusal
    return results


def _on_first_rank(work: Callable[[], None]) -> None:
    _on_all_ranks(lambda: work() if rank_and_size(None)[0] == 0 else None)


def _take_apart(optimizer: Optimizer, tensors: dict[str, Any]) -> dict[str, Any]:
    """Adds the optimizer's tensors to `tensors`, and gives the rest."""
    whole, state = optimizer.state_dict(), {}
    for n, given in whole["state"].items():
        tensors |= {f"optimizer.{n}.{k}": x for k, x in given.items() if isinstance(x, Tensor)}
        state[str(n)] = {k: x for k, x in given.items() if not isinstance(x, Tensor)}
    return {"state": state, "groups": whole["param_groups"]}


def _room_for_model(
    own: dict[str, Any], tables: dict[str, Tables], found: dict[str, Any], folder: Path
) -> dict[str, Any]:
    """New tensors, so that a failed read changes nothing. Tables get what is stored for them."""
    room: dict[str, Any] = {}
    for prefix, store in ((f"{prefix}store.", x.store) for prefix, x in tables.items()):
        for name, tensor in _section(found, prefix).items():
            room[prefix + name] = _room_in(store, name, tensor.size, tensor.properties.dtype)
    dense = {key: x for key, x in own.items() if not key.startswith(tuple(tables))}
    for key in sorted((dense | room).keys() ^ {key for key in found if key.startswith("model.")}):
        has = "lacks" if key in own else "has, but the model lacks,"
        raise ArgumentError(f"the checkpoint {folder} {has} {key}")
    for key, x in dense.items():
        if (shape := found[key].size) != x.shape:
            raise ArgumentError(
                f"{key} has shape {list(shape)} in {folder}, but the model needs {list(x.shape)}"
            )
    return room | {key: torch.empty_like(x) for key, x in dense.items()}


def _room_in(store: Store, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    def empty(shape: Sequence[int]) -> Tensor:
        if name in ("weight", "state") and store.settings.gpu_budget is not None:
            return pinned.zeros(shape, dtype, store.ids.device).on_device
        return store.ids.new_empty(shape, dtype=dtype)

    if isinstance(store, ShardedStore) and name in saved.SHARDED:
        return store.sharded(empty([len(store.own_range(shape[0])), *shape[1:]]), shape[0])
    return empty(shape)


def _room_for_optimizer(
    optimizer: Optimizer, stored: list[dict[str, Any]], found: dict[str, Any], folder: Path
) -> dict[str, Any]:
    both = stored, optimizer.param_groups
    sizes = [[len(group["params"]) for group in groups] for groups in both]
    if sizes[0] != sizes[1]:
        raise ArgumentError(
            f"the optimizer in {folder} has groups of {sizes[0]} parameters, not {sizes[1]}"
        )
    listed = ([x for group in groups for x in group["params"]] for groups in both)
    parameters = dict(zip(*listed, strict=True))
    room = {}
    for key, tensor in _section(found, "optimizer.").items():
        x, dtype = parameters[int(key.partition(".")[0])].detach(), tensor.properties.dtype
        like = torch.empty_like(x, dtype=dtype) if x.shape == tensor.size else None
        room[f"optimizer.{key}"] = torch.empty(tensor.size, dtype=dtype) if like is None else like
    return room


def _section(entries: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): x for key, x in entries.items() if key.startswith(prefix)}


def _read_index(folder: Path) -> dict[str, Any]:
    path = folder / _INDEX
    data = _files.read(path, _LARGEST_INDEX, "the checkpoint", ArgumentError)
    try:
        index = json.loads(data)
        is_newer = index["format"] > FORMAT
        if index["format"] == FORMAT:
            index |= {name: values.decoded(index[name]) for name in ("optimizer", "extra")}
            index["checksums"] = {Path(n).name: x for n, x in index["checksums"].items()}
        is_whole = is_newer or all(isinstance(index[name], kind) for name, kind in _FIELDS.items())  # type: ignore[arg-type]
        if is_whole and not is_newer and (optimizer := index["optimizer"]) is not None:
            is_whole = all(n.isdigit() for n in optimizer["state"]) and bool(optimizer["groups"])
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError):
        is_newer = is_whole = False
    if is_newer:
        raise ArgumentError(
            f"{path} has format {index['format']}, but this opsreg reads up to {FORMAT}; upgrade it"
        )
    if not (is_whole and _SAVE.fullmatch(index["folder"])):
        raise ArgumentError(f"{path} is damaged, or was not written by opsreg.distributed.save")
    return index


@contextmanager
def _naming(folder: Path, verb: str) -> Iterator[None]:
    try:
        with catch_warnings():
            filterwarnings("ignore", "torch.distributed is")  # That there is just one process.
            yield
    except (OSError, SafetensorError, dcp.CheckpointException) as error:
        failures = getattr(error, "failures", None)
        cause = next(iter(failures.values()))[0] if failures else error
        raise ArgumentError(f"the checkpoint {folder} cannot be {verb}: {cause}") from error

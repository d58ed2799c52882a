"""Checkpoints through `torch.distributed.checkpoint`, which load at any world size.

The tensors are safetensors and the rest is JSON, so nothing is unpickled. Each save fills a folder
of its own, and counts only once the index names it.
"""

import json
import math
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from warnings import catch_warnings, filterwarnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.optim import Optimizer

from opsreg import _files
from opsreg.distributed.exchange import rank_and_size
from opsreg.distributed.sharding import ShardedStore
from opsreg.errors import ArgumentError
from opsreg.nn.embedding import saved
from opsreg.nn.embedding.store import Store

FORMAT = 1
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

    `extra` is anything that JSON can hold, such as the step. Rank 0's is kept.
    """
    folder, is_first = Path(folder), rank_and_size(None)[0] == 0
    tensors = _entries(model)
    if others := [key for key, x in tensors.items() if not isinstance(x, Tensor)]:
        raise ArgumentError(f"{others[0]} is no tensor, and a checkpoint holds no pickles")
    plain = None if optimizer is None else _take_apart(optimizer, tensors)
    last = _SAVE.fullmatch(_read_index(folder)["folder"]) if (folder / _INDEX).exists() else None
    own = f"tensors-{int(last[1]) + 1 if last else 1}"
    shapes = {key: list(x.shape) for key, x in tensors.items()}
    index = {"format": FORMAT, "folder": own, "shapes": shapes, "optimizer": plain, "extra": extra}
    text = json.dumps(index, default=_as_json)
    if len(text) > _LARGEST_INDEX:
        raise ArgumentError(f"extra is over the limit of {_LARGEST_INDEX >> 20} MiB")

    if is_first:
        shutil.rmtree(folder / own, ignore_errors=True)  # What a killed save left.
    _barrier()
    with _naming(folder, "written"):
        writer = dcp.HuggingFaceStorageWriter(str(folder / own), save_distributed=True)
        dcp.save(tensors, storage_writer=writer)
    if is_first:
        _files.write(folder / _INDEX, text, "the checkpoint", ArgumentError)
        for old in folder.iterdir():
            if _SAVE.fullmatch(old.name) and old.name != own:
                shutil.rmtree(old, ignore_errors=True)
    _barrier()


def load(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None
) -> Any:
    """Every rank calls it. Gives what `save` took as `extra`."""
    folder = Path(folder)
    index = _read_index(folder)
    if optimizer is not None and index["optimizer"] is None:
        raise ArgumentError(f"the checkpoint {folder} was saved without an optimizer")
    with _naming(folder, "read"):
        reader = dcp.HuggingFaceStorageReader(str(folder / index["folder"]))
        found: dict[str, Any] = reader.read_metadata().state_dict_metadata
    for key, shape in index["shapes"].items():
        if key not in found or sum(c.sizes.numel() for c in found[key].chunks) != math.prod(shape):
            raise ArgumentError(f"the checkpoint {folder} lacks a file with part of {key}")

    tensors = _room_for_model(model, found, folder)
    if optimizer is not None:
        tensors |= _room_for_optimizer(optimizer, index["optimizer"], found, folder)
    with _naming(folder, "read"):
        dcp.load(tensors, storage_reader=reader)
    set_model_state_dict(model, _section(tensors, "model."))
    if optimizer is not None:
        state = {int(n): values for n, values in index["optimizer"]["state"].items()}
        for n, values in state.items():
            values |= _section(tensors, f"optimizer.{n}.")
        optimizer.load_state_dict({"state": state, "param_groups": index["optimizer"]["groups"]})
    return index["extra"]


def _entries(model: nn.Module) -> dict[str, Any]:
    """Under the names that they have without DDP or `torch.compile`."""
    return {f"model.{key}": x for key, x in get_model_state_dict(model).items()}


def _take_apart(optimizer: Optimizer, tensors: dict[str, Any]) -> dict[str, Any]:
    """Adds the optimizer's tensors to `tensors`, and gives the rest."""
    whole, state = optimizer.state_dict(), {}
    for n, values in whole["state"].items():
        tensors |= {f"optimizer.{n}.{k}": x for k, x in values.items() if isinstance(x, Tensor)}
        state[n] = {k: x for k, x in values.items() if not isinstance(x, Tensor)}
    return {"state": state, "groups": whole["param_groups"]}


def _as_json(x: Any) -> Any:
    if isinstance(x, Tensor) and x.numel() == 1:
        return x.item()
    raise ArgumentError(f"extra or the optimizer holds a {type(x).__name__}, which JSON cannot")


def _room_for_model(model: nn.Module, found: dict[str, Any], folder: Path) -> dict[str, Any]:
    """New tensors, so that a failed read changes nothing. Tables get their stored size."""
    own = _entries(model)
    for key in sorted(own.keys() ^ {key for key in found if key.startswith("model.")}):
        has = "lacks" if key in own else "has, but the model lacks,"
        raise ArgumentError(f"the checkpoint {folder} {has} {key}")
    # Wrappers change a module's path, so a store is known by its memory.
    stores = {m.format.data_ptr(): m for m in model.modules() if isinstance(m, Store)}
    formats = ((key, x) for key, x in own.items() if key.endswith("store.format"))
    by_prefix = {key.removesuffix("format"): stores.get(x.data_ptr()) for key, x in formats}
    room: dict[str, Any] = {}
    for key, x in own.items():
        name, shape = key.rpartition(".")[2], found[key].size
        store = by_prefix.get(key.removesuffix(name)) if name in saved.BY_BUCKET else None
        if shape[store is not None :] != x.shape[store is not None :]:
            raise ArgumentError(
                f"{key} has shape {list(shape)} in {folder}, but the model needs {list(x.shape)}"
            )
        if isinstance(store, ShardedStore):
            part = x.to_local().new_empty(len(store._span(shape[:1])), *shape[1:])
            room[key] = store.sharded(part, shape[0])
        else:
            room[key] = torch.empty_like(x) if store is None else x.new_empty(shape)
    return room


def _room_for_optimizer(
    optimizer: Optimizer, stored: dict[str, Any], found: dict[str, Any], folder: Path
) -> dict[str, Any]:
    sizes = [
        [len(g["params"]) for g in groups] for groups in (stored["groups"], optimizer.param_groups)
    ]
    if sizes[0] != sizes[1]:
        raise ArgumentError(
            f"the optimizer in {folder} has groups of {sizes[0]} parameters, not {sizes[1]}"
        )
    parameters = [x for group in optimizer.param_groups for x in group["params"]]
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
        is_whole = is_newer or all(isinstance(index[name], kind) for name, kind in _FIELDS.items())  # type: ignore[arg-type]
        if is_whole and not is_newer and (optimizer := index["optimizer"]) is not None:
            is_whole = all(n.isdigit() for n in optimizer["state"]) and bool(optimizer["groups"])
    except (ValueError, KeyError, TypeError, RecursionError):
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


def _barrier() -> None:
    if dist.is_initialized():
        dist.barrier()

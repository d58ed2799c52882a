"""Opens a file of `torch.export.save`. Nothing in it is unpickled or evaluated."""

import json
import sys
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opsreg._torch import saved
from opsreg.errors import ArgumentError, OpsregError

_LARGEST_JSON = 2**28


@contextmanager
def opened(path: Path) -> Iterator["ProgramFile"]:
    """Whatever goes wrong inside the block is put down to the file."""
    try:
        with zipfile.ZipFile(path) as archive:
            yield ProgramFile(archive)
    except OpsregError:
        raise
    except OSError as error:
        raise ArgumentError(f"{path} cannot be read: {error.strerror}") from error
    except Exception as error:
        cause = error if type(error) in (ValueError, zipfile.BadZipFile) else repr(error)
        raise ArgumentError(f"{path} is no program from torch.export.save: {cause}") from error


class ProgramFile:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        names = [name for name in archive.namelist() if name.endswith("/models/model.json")]
        if not names:
            raise ValueError("it holds no graph. A compiled package has none")
        self._root = names[0].removesuffix("models/model.json")
        self.program: dict[str, Any] = self._json("models/model.json")
        tensors = self.program["graph_module"]["graph"]["tensor_values"].values()
        on_gpu = any(meta["device"]["type"] == "cuda" for meta in tensors)
        self.device_type = "cuda" if on_gpu else "cpu"

    def extra(self, name: str) -> Any:
        """One of its `extra_files`, as JSON, or None."""
        is_there = f"{self._root}extra/{name}" in self._archive.namelist()
        return self._json(f"extra/{name}") if is_there else None

    def input_devices(self) -> list[str]:
        """The type of each argument's device, flattened. A constant counts as on the CPU."""
        module = self.program["graph_module"]
        specs = (
            x.get("user_input") or x.get("constant_input")
            for x in module["signature"]["input_specs"]
        )
        tensors = (spec.get("arg", {}).get("as_tensor") for spec in specs if spec)
        metas = module["graph"]["tensor_values"]
        return [metas[x["name"]]["device"]["type"] if x else "cpu" for x in tensors]

    def tensors(self, place: Callable[[str], torch.device]) -> dict[str, Tensor]:
        """Its weights, buffers and constants by name. Those that shared memory still do."""
        if self._archive.read(f"{self._root}byteorder").decode() != sys.byteorder:
            raise ValueError("its bytes are in another machine's order")
        storages: dict[str, Tensor] = {}
        tensors = {}
        for kind in ("weights", "constants"):
            for name, item in self._json(f"data/{kind}/model_{kind}_config.json")["config"].items():
                if item["use_pickle"]:
                    raise ArgumentError(
                        f"the program holds {name} as a pickle, which opsreg does not read; "
                        "package the model itself"
                    )
                meta, entry = item["tensor_meta"], f"data/{kind}/{item['path_name']}"
                if entry not in storages:
                    storages[entry] = self._bytes(entry).to(place(meta["device"]["type"]))
                tensors[name] = _viewed(storages[entry], meta)
        return tensors

    def _json(self, entry: str) -> Any:
        if self._archive.getinfo(self._root + entry).file_size > _LARGEST_JSON:
            raise ValueError(f"its graph is over the limit of {_LARGEST_JSON >> 20} MiB")
        return json.loads(self._archive.read(self._root + entry))

    def _bytes(self, entry: str) -> Tensor:
        data = torch.empty(self._archive.getinfo(self._root + entry).file_size, dtype=torch.uint8)
        with self._archive.open(self._root + entry) as content:
            for block in data.split(1 << 24):
                if content.readinto(block.numpy()) != len(block):  # type: ignore[attr-defined]
                    raise ValueError(f"{entry} is truncated")
        return data


def _viewed(data: Tensor, meta: dict[str, Any]) -> Tensor:
    sizes, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
    dtype = saved.dtype_of(meta["dtype"])
    if 0 in sizes:
        return data.new_empty(sizes, dtype=dtype)
    return data.view(dtype).as_strided(sizes, strides, meta["storage_offset"]["as_int"])

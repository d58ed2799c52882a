"""Writes a model repository."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from opsreg.errors import ArgumentError, PackageError
from opsreg.export import manifest
from opsreg.export.manifest import Manifest, archive
from opsreg.export.runtime import buckets
from opsreg.export.server.settings import PACKAGE, SETTINGS, Settings

NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
"""The server puts a model's name into a shell command."""

_TYPES = {"bool": "BOOL", "uint8": "UINT8", "float16": "FP16", "float32": "FP32", "float64": "FP64"}
_TYPES |= {f"int{bits}": f"INT{bits}" for bits in (8, 16, 32, 64)}
_MODEL = "from opsreg.export.server.model import TritonPythonModel  # noqa: F401\n"


def sent_as(dtype: str) -> str:
    """NumPy, and so a client, has no bfloat16 or float8."""
    is_rare = dtype not in _TYPES and getattr(torch, dtype).is_floating_point
    return "float32" if is_rare else dtype


def write(package: Path, repository: Path, name: str | None, settings: Settings) -> Path:
    """Adds a model, or replaces one that it wrote. Gives that model's folder."""
    name = re.sub(r"[^A-Za-z0-9_-]", "_", package.stem).lstrip("-") if name is None else name
    if not NAME.fullmatch(name):
        raise ArgumentError(f"the name is {name!r}, but must have only letters, digits, _, . and -")
    described, target = manifest.read(package), repository / name
    archive.check(package, described.checksum)
    if settings.buckets is not None:
        buckets.check(described, settings.buckets)
    config = "".join(f"{line}\n" for line in _config(name, described, settings))
    if os.path.lexists(target) and not _is_ours(target):
        raise ArgumentError(f"{target} holds files of its own; give another folder or name")
    try:
        repository.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".opsreg-", dir=repository) as scratch:
            (version := Path(scratch, "new", "1")).mkdir(parents=True)
            shutil.copyfile(package, version / PACKAGE)
            (version / "model.py").write_text(_MODEL)
            settings.write(version)
            (version.parent / "config.pbtxt").write_text(config, encoding="utf-8")
            if target.exists():
                target.rename(Path(scratch, "old"))
            version.parent.rename(target)
    except OSError as error:
        raise PackageError(f"{target} cannot be written: {error.strerror}") from error
    return target


def _is_ours(model: Path) -> bool:
    held = {str(x.relative_to(model)) for x in model.rglob("*") if "__pycache__" not in x.parts}
    own = {"config.pbtxt", "1", *(f"1/{name}" for name in (PACKAGE, SETTINGS, "model.py"))}
    return held == own and not model.is_symlink()


def _config(name: str, described: Manifest, settings: Settings) -> Iterator[str]:
    """The server gathers requests only if each has a leading axis, which here is always 1."""
    if written := [item.name for item in described.tensors if item.written]:
        raise PackageError(
            f"the package writes to {written[0]}, which a server's request cannot keep"
        )
    yield from (f'name: "{name}"', 'backend: "python"', f"max_batch_size: {settings.max_batch}")
    yield "dynamic_batching {}"
    yield "instance_group { kind: KIND_CPU count: 1 }  # The model itself takes any GPU."
    for item in described.tensors:
        yield f"input {{ {_tensor(item)} allow_ragged_batch: true }}"
    for output in described.outputs:
        if output.dtype:
            yield f"output {{ {_tensor(output)} }}"


def _tensor(item: Any) -> str:
    if (dtype := sent_as(item.dtype)) not in _TYPES:
        raise PackageError(f"{item.name} is {dtype}, which the server cannot send")
    dims = [-1 if size is None or size.factors else size.constant for size in item.shape] or [1]
    name = json.dumps(item.name, ensure_ascii=False)
    return f"name: {name} data_type: TYPE_{_TYPES[dtype]} dims: {dims}"

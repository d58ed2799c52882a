"""What a package needs of its machine and its inputs, kept as JSON inside the `.pt2`."""

import json
import platform
import zipfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from opsreg import _torch
from opsreg.errors import PackageError
from opsreg.registry.call import dtype_name

FORMAT = 1
_ENTRY = "extra/opsreg.json"
_LARGEST = 2**24


@dataclass(frozen=True)
class Size:
    """constant + Σ factor · symbol."""

    constant: int
    factors: dict[str, int]


@dataclass(frozen=True)
class Input:
    name: str
    dtype: str | None = None
    """None for an input that is no tensor, whose `value` was compiled in."""
    device: str | None = None
    shape: tuple[Size | None, ...] = ()
    """None for a size that is not linear in the symbols."""
    written: bool = False
    value: Any = None


@dataclass(frozen=True)
class Manifest:
    torch_version: str
    processor: str
    cpu_capability: str
    gpu: str | None
    inputs: tuple[Input, ...]
    ranges: dict[str, tuple[int, int | None]]


def gpu_name(device: torch.device | int) -> str:
    return "sm{}{}".format(*torch.cuda.get_device_capability(device))


def describe(program: torch.export.ExportedProgram) -> Manifest:
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    specs = [s.arg for s in program.graph_signature.input_specs if s.kind.name == "USER_INPUT"]
    written = _torch.written_inputs(program)
    devices = {x.device for x in values.values() if isinstance(x, torch.Tensor)}
    gpus = [device for device in devices if device.type == "cuda"]
    return Manifest(
        torch_version=str(torch.__version__),
        processor=platform.machine(),
        cpu_capability=torch.backends.cpu.get_cpu_capability(),
        gpu=gpu_name(gpus[0]) if gpus else None,
        inputs=tuple(
            _input(s.name, getattr(s, "value", values.get(s.name)), s.name in written)
            for s in specs
        ),
        ranges={
            str(symbol): (int(max(r.lower, 0)), int(r.upper) if r.upper < 2**62 else None)
            for symbol, r in program.range_constraints.items()
            if symbol.is_Symbol
        },
    )


def _input(name: str, example: Any, written: bool) -> Input:
    if isinstance(example, torch.Tensor):
        shape = tuple(map(_size, example.shape))
        return Input(name, dtype_name(example.dtype), example.device.type, shape, written)
    if not isinstance(example, bool | int | float | str | None):
        raise PackageError(
            f"the input {name} is a dynamic {type(example).__name__}, which a package cannot take; "
            "make it a constant, or take it from a tensor's size"
        )
    return Input(name, value=example)


def _size(size: int | torch.SymInt) -> Size | None:
    if isinstance(size, int):
        return Size(size, {})
    terms = _torch.expression(size).as_coefficients_dict()
    if not all(factor.is_Integer and (t.is_Symbol or t == 1) for t, factor in terms.items()):
        return None
    factors = {str(term): int(factor) for term, factor in terms.items() if term != 1}
    return Size(int(sum(factor for term, factor in terms.items() if term == 1)), factors)


def write(manifest: Manifest, path: Path) -> None:
    with zipfile.ZipFile(path, "a") as archive:
        root = archive.namelist()[0].split("/")[0]
        archive.writestr(f"{root}/{_ENTRY}", json.dumps({"format": FORMAT, **asdict(manifest)}))


def read(path: Path) -> Manifest:
    """Reads no code and unpickles nothing."""
    try:
        with zipfile.ZipFile(path) as archive:
            found = [item for item in archive.infolist() if item.filename.endswith(f"/{_ENTRY}")]
            if not found or found[0].file_size > _LARGEST:
                raise PackageError(f"{path} was not written by opsreg.export.package")
            fields = json.loads(archive.read(found[0]))
        if (version := fields.pop("format")) != FORMAT:
            raise PackageError(
                f"{path} has format {version}, but this opsreg reads {FORMAT}; upgrade"
            )
        inputs = tuple(
            Input(**{**item, "shape": tuple(size and Size(**size) for size in item["shape"])})
            for item in fields.pop("inputs")
        )
        return Manifest(inputs=inputs, **fields)
    except OSError as error:
        raise PackageError(f"{path} cannot be read: {error.strerror}") from error
    except (zipfile.BadZipFile, ValueError, KeyError, TypeError, AttributeError) as error:
        raise PackageError(f"{path} is damaged, or is no package: {error}") from error

"""A delta as a file: safetensors, whose metadata has a header in JSON and a checksum.

The checksum is a CRC-32 over the header, and then each tensor in the order of the names, as its
name, dtype and shape with a NUL after each, and its bytes. A shape is like "3,4".
"""

import json
import os
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from opsreg.errors import DeltaError
from opsreg.nn.embedding.journal import Listing
from opsreg.registry.call import dtype_name

FORMAT = 1
_DENSE = "dense/"
_DAMAGE = OSError, SafetensorError, ValueError, KeyError, TypeError, RecursionError


@dataclass(frozen=True)
class Change:
    """What a delta says of one store. A version rises with training."""

    names: list[int]
    seed: int
    since: int | None
    """None if the delta has the whole table."""
    until: int
    digest: int
    untouched: int
    """The digest of the rows that the delta leaves alone, which shows that they are the same."""


@dataclass(frozen=True)
class Delta:
    written: int
    """Nanoseconds since 1970. It rises with each delta of a writer."""
    changes: Mapping[str, Change]
    """By the prefix of the store's keys in the model's `state_dict`."""
    listings: Mapping[str, Listing]
    dense: Mapping[str, Tensor]


def bytes_of(x: Tensor) -> memoryview:
    """Of a contiguous tensor on the host."""
    return x.view(-1).view(torch.uint8).numpy().data if x.numel() else memoryview(bytearray())


def write(path: Path, delta: Delta) -> None:
    """The file takes the place of `path` whole or not at all."""
    changes = {prefix: asdict(change) for prefix, change in delta.changes.items()}
    header = json.dumps({"format": FORMAT, "written": delta.written, "changes": changes})
    tensors = {_DENSE + name: x for name, x in delta.dense.items()}
    for prefix, listing in delta.listings.items():
        tensors |= {f"{part}/{prefix}": x.contiguous() for part, x in listing._asdict().items()}
    scratch = path.parent / f".opsreg-{os.urandom(8).hex()}"
    try:
        scratch.touch()
        mode = scratch.stat().st_mode  # The library's files are for their owner alone.
        save_file(tensors, scratch, {"delta": header, "checksum": _checksum(header, tensors)})
        scratch.chmod(mode)
        with scratch.open("rb") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise DeltaError(f"{path} cannot be written: {cause}") from error
    finally:
        with suppress(OSError):
            scratch.unlink()


def read(path: Path) -> Delta:
    try:
        path.open("rb").close()
    except OSError as error:
        raise DeltaError(f"{path} cannot be read: {error.strerror}") from error
    try:
        with safe_open(path, "pt") as file:
            if "delta" not in (metadata := file.metadata() or {}):
                raise ValueError("it was not written by a DeltaWriter")
            if (version := (header := json.loads(metadata["delta"]))["format"]) > FORMAT:
                raise DeltaError(
                    f"{path} has format {version}, but this opsreg reads up to {FORMAT}; upgrade"
                )
            # Copies, since the file may change under its mapping.
            tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
        if _checksum(metadata["delta"], tensors) != metadata["checksum"]:
            raise ValueError("it fails its checksum")
        changes = {prefix: Change(**fields) for prefix, fields in header["changes"].items()}
        listings = {
            prefix: Listing(*(tensors.pop(f"{part}/{prefix}") for part in Listing._fields))
            for prefix in changes
        }
        dense = {name.removeprefix(_DENSE): x for name, x in tensors.items()}
        return Delta(header["written"], changes, listings, dense)
    except _DAMAGE as error:
        raise DeltaError(f"{path} is damaged, or is no delta: {error}") from error


def time_of(path: Path) -> int:
    """When it was written, or 0 if its header cannot be read."""
    with suppress(*_DAMAGE), safe_open(path, "pt") as file:
        return int(json.loads(file.metadata()["delta"])["written"])
    return 0


def _checksum(header: str, tensors: Mapping[str, Tensor]) -> str:
    crc = zlib.crc32(header.encode())
    for name, x in sorted(tensors.items()):
        label = "\0".join([name, dtype_name(x.dtype), ",".join(map(str, x.shape)), ""])
        crc = zlib.crc32(bytes_of(x), zlib.crc32(label.encode(), crc))
    return f"crc32:{crc:08x}"

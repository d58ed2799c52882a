"""The `.pt2` as a zip file: the manifest's place in it, its checksum, and putting it in place.

The checksum is a CRC-32 over every other entry in the order of their names, each as its name below
the root folder, NUL, its size in decimal, NUL and its content. Last comes the manifest, with zeros
for the checksum's own digits.
"""

import json
import mmap
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from opsreg.errors import ArgumentError, PackageError

_ENTRY = "extra/opsreg.json"
_LARGEST_MANIFEST, _BLOCK = 2**24, 2**22
_BLANK = "crc32:00000000"


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with path.open("rb") as file:
            try:
                with zipfile.ZipFile(file) as archive:
                    yield archive
            except PackageError:
                raise
            except Exception as error:  # zipfile meets damage with errors of a dozen kinds.
                file.seek(0)
                is_cut = file.read(2) == b"PK" and not zipfile.is_zipfile(file)
                cause = "it is truncated" if is_cut else error
                raise PackageError(f"{path} is damaged, or is no package: {cause}") from error
    except OSError as error:
        raise PackageError(f"{path} cannot be read: {error.strerror}") from error


def _name(entry: zipfile.ZipInfo) -> str:
    return entry.filename.partition("/")[2]


def _manifest_in(archive: zipfile.ZipFile, path: Path) -> bytes:
    entries = {_name(entry): entry for entry in archive.infolist()}
    if _ENTRY not in entries or entries[_ENTRY].file_size > _LARGEST_MANIFEST:
        advice = "; it is an exported program, which `opsreg export` packages"
        raise PackageError(
            f"{path} was not written by opsreg.export.package"
            + (advice if "models/model.json" in entries else "")
        )
    return archive.read(entries[_ENTRY])


def manifest_text(path: Path) -> bytes:
    with _opened(path) as archive:
        return _manifest_in(archive, path)


def _checksum(archive: zipfile.ZipFile, blank_manifest: bytes) -> str:
    crc = 0
    for entry in sorted(archive.infolist(), key=_name):
        if _name(entry) != _ENTRY and not entry.is_dir():
            crc = zlib.crc32(f"{_name(entry)}\0{entry.file_size}\0".encode(), crc)
            with archive.open(entry) as content:
                while block := content.read(_BLOCK):
                    crc = zlib.crc32(block, crc)
    return f"crc32:{zlib.crc32(blank_manifest, crc):08x}"


def check(path: Path, checksum: str) -> None:
    with _opened(path) as archive:
        text = re.sub(rb"crc32:[0-9a-f]{8}", _BLANK.encode(), _manifest_in(archive, path), count=1)
        if (found := _checksum(archive, text)) != checksum:
            raise PackageError(f"{path} was altered: its checksum is {found}, but was {checksum}")


def add(path: Path, name: str, content: memoryview) -> tuple[str, int]:
    """Gives the place that `read_into` takes. Torch would read an entry in `extra/` as text."""
    with zipfile.ZipFile(path, "a") as archive:
        root = archive.namelist()[0].split("/")[0]
        with archive.open(f"{root}/opsreg/{name}", "w", force_zip64=True) as entry:
            entry.write(content)
    return f"opsreg/{name}", 0


def find(path: Path, content: memoryview) -> tuple[str, int] | None:
    """A place in the compiled code that already holds these bytes."""
    with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory() as folder:
        for entry in (entry for entry in archive.infolist() if entry.filename.endswith(".so")):
            with (
                Path(archive.extract(entry, folder)).open("rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as code,
            ):
                if (offset := code.find(content)) >= 0:
                    return _name(entry), offset
    return None


def read_into(room: memoryview, path: Path, place: tuple[str, int]) -> None:
    with _opened(path) as archive:
        [entry] = (entry for entry in archive.infolist() if _name(entry) == place[0])
        with archive.open(entry) as content:
            content.seek(place[1])
            for start in range(0, len(room), _BLOCK):
                part = room[start : start + _BLOCK]
                part[:] = content.read(len(part))


def seal(path: Path, manifest: dict[str, Any]) -> None:
    text = json.dumps(manifest | {"checksum": _BLANK}, allow_nan=False)
    with zipfile.ZipFile(path, "a") as archive:
        root = archive.namelist()[0].split("/")[0]
        checksum = _checksum(archive, text.encode())
        archive.writestr(f"{root}/{_ENTRY}", text.replace(_BLANK, checksum, 1))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a scratch file, which takes the place of `path` whole or not at all."""
    if path.is_dir() or not path.parent.is_dir():
        problem = "is a folder" if path.is_dir() else "is in a folder that does not exist"
        raise ArgumentError(f"path {path} {problem}, but must name a file to write")
    target = path.resolve()
    beside = target.with_name(f".opsreg-{os.urandom(8).hex()}")
    with _writing(path, beside):
        beside.touch()  # Fails now, and not after minutes of compiling.
    with tempfile.TemporaryDirectory(prefix="opsreg-") as folder:
        yield Path(folder, "model.pt2")
        with _writing(path, beside):
            with Path(folder, "model.pt2").open("rb") as built, beside.open("wb") as copy:
                shutil.copyfileobj(built, copy, _BLOCK)
                copy.flush()
                os.fsync(copy.fileno())
            with suppress(FileNotFoundError):
                shutil.copymode(target, beside)
            beside.replace(target)


@contextmanager
def _writing(path: Path, scratch: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PackageError(f"{path} cannot be written: {error.strerror}") from error
    finally:
        with suppress(OSError):
            scratch.unlink()

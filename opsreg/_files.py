"""Reads and writes the small files that users keep."""

import os
from contextlib import suppress
from pathlib import Path


def read(path: Path, largest: int, what: str, error: type[Exception]) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(largest + 1)
    except OSError as cause:
        raise error(f"{what} {path} cannot be read: {cause.strerror}") from cause
    if len(data) > largest:
        raise error(f"{what} {path} is over the limit of {largest >> 20} MiB")
    return data


def write(path: Path, text: str, what: str, error: type[Exception]) -> None:
    """On failure the old file stays."""
    path = path.resolve()
    scratch = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch.write_text(text, encoding="utf-8", newline="\n")
        scratch.replace(path)
    except OSError as cause:
        with suppress(OSError):
            scratch.unlink()
        raise error(f"{what} {path} cannot be written: {cause.strerror}") from cause

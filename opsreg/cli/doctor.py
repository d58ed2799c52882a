"""`opsreg doctor`."""

import os
import platform
import shutil
import subprocess
import sysconfig
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch

from opsreg import _triton, targets
from opsreg.cli.console import out, table
from opsreg.errors import TuningError
from opsreg.kernels import tables


class Finding(NamedTuple):
    part: str
    found: str | None
    without_it: str = ""


def doctor() -> None:
    """Show versions, the GPU and compilers, and what is missing."""
    findings = list(_findings())
    listing = table("part", "found")
    for finding in findings:
        listing.add_row(finding.part, finding.found or "missing")
    out.print(listing, "")
    for finding in findings:
        if finding.found is None:
            out.print(f"No {finding.part}: {finding.without_it}.")
    if all(finding.found for finding in findings):
        out.print("Nothing is missing.")


def _findings() -> Iterator[Finding]:
    yield Finding("opsreg", _version("opsreg") or "a checkout")
    yield Finding("Python", platform.python_version())
    yield Finding("torch", str(torch.__version__))
    yield Finding("sympy", _version("sympy"), "nothing compiles; pip install sympy")
    triton = _triton.triton.__version__ if _triton.INSTALLED else None
    yield Finding("Triton", triton, "its kernels cannot run; pip install triton")
    gpus = [_gpu(index) for index in range(torch.cuda.device_count())]
    why = "none is visible" if torch.version.cuda else "this torch is built without CUDA"
    yield Finding("GPU", "\n".join(gpus) or None, f"{why}, so ops run on their CPU routes")
    compiler = _program(os.environ.get("CXX", "g++"), line=0)
    yield Finding("C++ compiler", compiler, "packaging and compiling for the CPU fail; install g++")
    headers = Path(sysconfig.get_path("include"), "Python.h")
    found = str(headers.parent) if headers.exists() else None
    yield Finding("Python headers", found, "torch.compile and Triton fail; install python3-dev")
    if gpus:
        from torch.utils.cpp_extension import CUDA_HOME

        toolkit = _program(f"{CUDA_HOME}/bin/nvcc", line=-2)
        yield Finding("CUDA toolkit", toolkit, "GPU packages cannot be built; set CUDA_HOME")
    if os.environ.get("OPSREG_TUNING") or tables.users_path().exists():
        yield _tuning_table()
    for variable in ("OPSREG_ROUTE", "OPSREG_CHECK", "TRITON_INTERPRET"):
        if value := os.environ.get(variable):
            yield Finding(variable, value)


def _tuning_table() -> Finding:
    try:
        tuned = tables.read(tables.users_path())
    except TuningError as error:
        return Finding("usable tuning table", None, str(error))
    return Finding("tuning table", f"{tables.users_path()} ({', '.join(tuned) or 'empty'})")


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _gpu(index: int) -> str:
    target = targets.of(torch.device("cuda", index))
    note = "" if target.arch >= 80 or target.interpreted else "; our kernels need sm80 or newer"
    return f"{torch.cuda.get_device_name(index)} ({target.name}{note})"


def _program(name: str, line: int) -> str | None:
    if shutil.which(name) is None:
        return None
    result = subprocess.run([name, "--version"], capture_output=True, text=True, check=False)
    lines = result.stdout.splitlines()
    return lines[line] if len(lines) > abs(line) else name

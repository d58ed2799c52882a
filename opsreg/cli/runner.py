"""`opsreg runner`."""

import importlib.util
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import torch
import typer

from opsreg import export
from opsreg.cli.console import errors, out
from opsreg.errors import ArgumentError, PackageError


def runner(
    folder: Annotated[Path, typer.Argument(help="CMake's build folder, which gets opsreg_run.")],
) -> None:
    """Build the C++ program that runs packages, against the installed torch."""
    cmake = shutil.which("cmake") or shutil.which("cmake", path=Path(sys.executable).parent)
    if cmake is None:
        raise PackageError("building the runner needs cmake; pip install 'opsreg[runner]'")
    if folder.exists() and not folder.is_dir():
        raise ArgumentError(f"{folder} is a file, but must be a folder")
    source, built = Path(export.__file__).resolve().with_name("runner"), folder.resolve()
    settings = ["-DCMAKE_BUILD_TYPE=Release", f"-DTORCH_ROOT={Path(torch.__file__).parent}"]
    if (headers := importlib.util.find_spec("nlohmann_json")) and headers.origin:
        settings.append(f"-DNLOHMANN_JSON_INCLUDE={Path(headers.origin).with_name('include')}")
    for words in (["-S", str(source), "-B", str(built), *settings], ["--build", str(built)]):
        errors.print(shlex.join(["cmake", *words]), soft_wrap=True)
        done = subprocess.run([cmake, *words], capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise PackageError(f"cmake failed:\n{done.stdout}{done.stderr}".rstrip())
    out.print(f"Wrote {folder / 'opsreg_run'}", soft_wrap=True)

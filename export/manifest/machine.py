"""The machine that a package is built for, and whether this one will do."""

import os
import platform
from contextlib import suppress
from pathlib import Path

import torch

from opsreg.errors import PackageError
from opsreg.export.manifest import Manifest

_X86_LEVELS = ("DEFAULT", "AVX2", "AVX512")


def gpu_name(device: torch.device | int) -> str:
    return "sm{}{}".format(*torch.cuda.get_device_capability(device))


def check(path: Path, built: Manifest) -> None:
    def refuse(need: str, have: str) -> PackageError:
        return PackageError(f"{path} was built for {need}, but this is {have}; package it here")

    if built.torch_version.split(".")[:2] != torch.__version__.split(".")[:2]:
        raise refuse(f"torch {built.torch_version}", f"torch {torch.__version__}")
    if built.processor != platform.machine():
        raise refuse(built.processor, platform.machine())
    if built.gpu is not None:
        if not torch.cuda.is_available():
            raise refuse(f"an {built.gpu} GPU", "a machine without one")
        if built.gpu != (here := gpu_name(torch.cuda.current_device())):
            raise refuse(f"an {built.gpu} GPU", f"an {here}")
    elif built.cpu_capability != (here := torch.backends.cpu.get_cpu_capability()):
        lesser = _X86_LEVELS[: _X86_LEVELS.index(here)] if here in _X86_LEVELS else ("DEFAULT",)
        if built.cpu_capability not in lesser:
            raise refuse(f"a CPU with {built.cpu_capability}", f"one with {here}")


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [total]
    with suppress(OSError, ValueError):  # A container's.
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    with suppress(OSError, ValueError, IndexError):
        limits.append(
            int(Path("/proc/meminfo").read_text().split("Available:")[1].split()[0]) << 10
        )
    return min(limits)

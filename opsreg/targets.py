"""What a call runs on: the CPU, Triton's interpreter, or one architecture of NVIDIA GPU."""

import functools
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from opsreg import _triton
from opsreg.errors import ArgumentError

# The shared memory that one thread block may use, in KiB.
_SHARED_MEMORY = {70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227}
_SHARED_MEMORY |= {100: 227, 103: 227, 110: 227, 120: 99, 121: 99}
_SHARED_MEMORY_OF_UNKNOWN_CARDS = 99


@dataclass(frozen=True)
class Target:
    name: str
    arch: int = 0
    """The compute capability of an NVIDIA GPU, 90 for sm90, and 0 for anything else."""
    interpreted: bool = False
    simulated: bool = False
    """Whether it is a GPU to routing and tracing, while the interpreter makes its launches."""

    @property
    def shared_memory(self) -> int:
        return 1024 * _SHARED_MEMORY.get(self.arch, _SHARED_MEMORY_OF_UNKNOWN_CARDS)


CPU = Target("cpu")
INTERPRETER = Target("interpreter", interpreted=True)
_NAMED = {t.name: t for t in (CPU, INTERPRETER, *(Target(f"sm{a}", a) for a in _SHARED_MEMORY))}
GPUS = tuple(name for name, target in _NAMED.items() if target.arch)
"""From the oldest on."""


class _State(threading.local):
    assumed: Target | None = None


_state = _State()


def named(name: str) -> Target:
    """A GPU from sm100 on need not be a known one."""
    if name in _NAMED:
        return _NAMED[name]
    if not (isinstance(name, str) and re.fullmatch("sm[1-9][0-9]{2}", name)):
        known = ", ".join(_NAMED)
        raise ArgumentError(f"target is {name!r}, but must be one of {known}, or a newer GPU")
    return Target(name, int(name[2:]))


def assumed() -> Target | None:
    return _state.assumed


def of(device: torch.device) -> Target:
    return _state.assumed or _detect(device)


@contextmanager
def assume(target: Target) -> Iterator[None]:
    """Routes and launches as if every tensor were on `target`, to try a GPU's code without one."""
    before, _state.assumed = _state.assumed, target
    try:
        yield
    finally:
        _state.assumed = before


@functools.cache
def _detect(device: torch.device) -> Target:
    if device.type in ("cpu", "cuda") and _triton.INTERPRETING:
        return INTERPRETER
    if device.type != "cuda":
        return Target(device.type)
    if torch.version.hip:
        return Target("rocm")
    if not torch.cuda.is_available():
        return named("sm80")  # Fake CUDA tensors: take the oldest card that our kernels serve.
    major, minor = torch.cuda.get_device_capability(device)
    return Target(f"sm{major}{minor}", 10 * major + minor)

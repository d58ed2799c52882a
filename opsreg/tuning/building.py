"""Compiles launches in other processes, which fills Triton's cache on disk for this one."""

import importlib
import io
import multiprocessing
import sys
from collections.abc import Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from typing import Any, Self

import torch

from opsreg import targets
from opsreg._triton import triton
from opsreg.launching.groups import mapped
from opsreg.testing import races, simulation
from opsreg.testing.simulation import Launch


class Builder:
    def __init__(self, target: targets.Target, processes: int) -> None:
        self._target = target
        self._pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"))
        self._started: dict[str, Future[str | None]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def start(self, launches: Iterable[Launch]) -> list[Future[str | None]]:
        """Each future gives the reason why its launch cannot run, or None."""
        return [self._start(launch) for launch in launches]

    def _start(self, launch: Launch) -> Future[str | None]:
        unspecialized = {p.name for p in launch.kernel.params if p.do_not_specialize}

        def stand_in(name: str, x: Any) -> Any:
            """As little as decides the binary, so that workloads share a build."""
            if isinstance(x, torch.Tensor):
                return x.dtype
            return 0 if name in unspecialized and type(x) is int and x < 2**31 else x

        arguments = {n: mapped(partial(stand_in, n), x) for n, x in launch.arguments.items()}
        home = launch.kernel.fn.__module__, launch.kernel.fn.__name__
        key = repr((id(launch.kernel), arguments))
        if key not in self._started and _importable(*home) is launch.kernel:
            self._started[key] = self._pool.submit(_build_named, home, arguments, self._target.name)
        elif key not in self._started:
            self._started[key] = Future()
            self._started[key].set_result(_build(launch.kernel, arguments, self._target.name))
        return self._started[key]


def _importable(module: str, name: str) -> Any:
    """The bare kernel that another process would find under this name, if any."""
    if module not in sys.modules or module == "__main__" or module.startswith("_opsreg_"):
        return None
    kernel = getattr(sys.modules[module], name, None)
    while isinstance(kernel, triton.runtime.Heuristics | triton.runtime.Autotuner):
        kernel = kernel.fn
    return kernel


def _build_named(home: tuple[str, str], arguments: dict[str, Any], target: str) -> str | None:
    importlib.import_module(home[0])
    return _build(_importable(*home), arguments, target)


def _build(kernel: Any, arguments: dict[str, Any], target: str) -> str | None:
    def made(x: Any) -> Any:
        return torch.empty(1, dtype=x) if isinstance(x, torch.dtype) else x

    given = {n: mapped(made, x) for n, x in arguments.items()}
    try:
        # On a failure Triton prints the whole program.
        with simulation.built_for(target) as binaries, redirect_stdout(io.StringIO()):
            kernel[(1,)](**given)
    except Exception as error:
        return f"does not compile: {type(error).__name__}"
    if races.found_in(binaries[0]):
        return "racy"
    return (
        "too large" if binaries[0].metadata.shared > targets.named(target).shared_memory else None
    )

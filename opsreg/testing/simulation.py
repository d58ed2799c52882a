"""Runs and builds Triton kernels without a GPU, and records their launches.

TRITON_INTERPRET is read when a kernel is defined, so a process could either interpret or compile.
These contexts swap Triton's entry points instead, for every thread, and put them back.
"""

import functools
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch

import torch

from opsreg import _triton, targets
from opsreg._triton import tl, triton
from opsreg.kernels.jagged.spoil import spoil_kernel
from opsreg.launching import launches as launches_
from opsreg.launching import replay
from opsreg.launching.groups import leaves
from opsreg.testing import addresses, arithmetic, libdevice
from opsreg.testing.accuracy import NotRun
from opsreg.testing.interning import interned


@dataclass
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]
    uses_float_atomics: bool = False
    """Known only in the interpreter."""
    configurations: int = 1
    """Among how many its autotuner chooses."""

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [x for x in leaves(tuple(self.arguments.values())) if isinstance(x, torch.Tensor)]


_forced = [0]
"""The configuration that autotuners take in a simulation, as they have no GPU to time."""


@contextmanager
def recorded(*, launching: bool = True) -> Iterator[list[Launch]]:
    """Lists the kernels' own launches in the block. Without `launching` none is made."""
    launches: list[Launch] = []
    run = triton.JITFunction.run

    def record(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if not warmup and kernel is not spoil_kernel:
            launches.append(_launch(kernel, grid, args, kwargs))
        return run(kernel, *args, grid=grid, warmup=warmup, **kwargs) if launching else None

    with patch.object(triton.JITFunction, "run", record), _untimed(launches):
        yield launches


@contextmanager
def interpreted() -> Iterator[list[Launch]]:
    """Routes CPU tensors to Triton kernels and interprets those, listing the launches.

    A load or store outside the tensors passed to a launch raises before it is made. On meta
    tensors only the last programs run, for their addresses.
    """
    with _interpreting() as launches, targets.assume(targets.INTERPRETER):
        yield launches


@contextmanager
def simulated(target: str) -> Iterator[list[Launch]]:
    """Like `interpreted`, but routes as for a GPU, so that kernels can be traced too."""
    gpu = replace(targets.named(target), simulated=True)
    with _interpreting() as launches, _driver(gpu), targets.assume(gpu):
        yield launches


@contextmanager
def built_for(target: str) -> Iterator[list[Any]]:
    """Compiles each launch for a GPU in place of running it, and lists the binaries."""
    gpu, binaries = targets.named(target), []
    run = triton.JITFunction.run

    def build(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        if not warmup:
            binaries.append(run(kernel, *args, grid=grid, warmup=True, **kwargs))

    def build_each(tuner: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        """An autotuner passes over those that do not fit, so only one of them has to."""
        first = len(binaries)
        for one in launches_.Launch(tuner, grid, args, kwargs).alternatives():
            one.make()
        own = sorted(binaries[first:], key=lambda binary: binary.metadata.shared)
        binaries[first:] = own[:1] + [x for x in own[1:] if x.metadata.shared <= gpu.shared_memory]

    with (
        _driver(gpu),
        targets.assume(gpu),
        patch.object(triton.JITFunction, "run", build),
        patch.object(triton.runtime.Autotuner, "run", build_each),
    ):
        yield binaries


@contextmanager
def configuration(number: int) -> Iterator[None]:
    """Which of their configurations autotuners take, in `recorded` and `interpreted` blocks."""
    _forced.append(number)
    try:
        yield
    finally:
        _forced.pop()


@contextmanager
def poisoned_memory() -> Iterator[None]:
    """Fills fresh buffers with NaN. A function mode would not reach into a backward."""

    def poisoning(allocate: Any) -> Any:
        def poisoned(*args: Any, **kwargs: Any) -> torch.Tensor:
            x = allocate(*args, **kwargs)
            x.data.fill_(torch.nan if x.is_floating_point() else 113)
            return x

        return poisoned

    allocators = [(torch, name) for name in ("empty", "empty_like", "empty_strided")]
    allocators += [(torch.Tensor, name) for name in ("new_empty", "new_empty_strided")]  # type: ignore[misc]
    with ExitStack() as stack, replay.suspended():
        for owner, name in allocators:
            stack.enter_context(patch.object(owner, name, poisoning(getattr(owner, name))))
        yield


class _Driver:
    """As much of a GPU's driver as Triton's compiler asks for."""

    def __init__(self, gpu: targets.Target) -> None:
        self._gpu = gpu

    def get_current_target(self) -> Any:
        return triton.backends.compiler.GPUTarget("cuda", self._gpu.arch, 32)

    def get_current_device(self) -> str:
        return self._gpu.name  # Triton keeps its binaries by device.

    def get_current_stream(self, device: str) -> int:
        return 0


def _driver(gpu: targets.Target) -> Any:
    return patch.object(triton.runtime.driver, "_active", _Driver(gpu))


def _untimed(launches: list[Launch]) -> Any:
    """Patches autotuners to take the `configuration` in force, or the next that can be built."""

    def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        configs, first = tuner.prune_configs(kwargs), len(launches)
        start = _forced[-1] % len(configs)
        for config in (order := configs[start:] + configs[:start]):
            if config.pre_hook:
                config.pre_hook(tuner.nargs | kwargs | config.all_kwargs())
            try:
                binary = tuner.fn.run(*args, **kwargs, **config.all_kwargs())
                break
            except triton.runtime.OutOfResources:
                if config is order[-1]:
                    raise
        for launch in launches[first:]:
            launch.configurations = len(configs)
        return binary

    return patch.object(triton.runtime.Autotuner, "run", run)


def _launch(kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Launch:
    arguments = launches_.Launch(kernel, grid, args, kwargs).given
    return Launch(kernel, tuple(grid(arguments) if callable(grid) else grid), arguments)


@contextmanager
def _interpreting() -> Iterator[list[Launch]]:
    from triton.runtime import interpreter

    launches: list[Launch] = []
    kind = interpreter.InterpretedFunction if _triton.INTERPRETING else triton.JITFunction

    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        if warmup:
            return
        if getattr(kernel, "is_gluon", bool)():
            raise NotRun("Triton's interpreter cannot run Gluon")
        launch = _launch(kernel, grid, args, kwargs)
        if kernel is not spoil_kernel:
            launches.append(launch)
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(_calling_helpers(kind))
            stack.enter_context(libdevice.interpreting(kernel.fn))
            stack.enter_context(_naming_what_it_lacks())
            function = _rewritten(kernel.fn)
            if any(x.is_meta for x in launch.tensors):
                addresses.run_last_programs(function, launch.grid, launch.arguments)
                return
            stack.enter_context(_watching_memory(launch))
            interpreter.GridExecutor(function, kernel.arg_names, launch.grid)(*args, **kwargs)

    with patch.object(kind, "run", run), arithmetic.mended(), interned(), _untimed(launches):
        yield launches


@contextmanager
def _naming_what_it_lacks() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = error.__cause__ or error
        if isinstance(cause, NotImplementedError):
            raise NotRun(f"Triton's interpreter cannot run it: {cause}") from error
        if isinstance(cause, NotRun):
            raise cause from None
        raise


@functools.cache
def _rewritten(function: Any) -> Any:
    from triton.runtime import interpreter

    return interpreter.InterpretedFunction(function).rewrite()


@contextmanager
def _calling_helpers(kind: type) -> Iterator[None]:
    """Lets interpreted code call `@triton.jit` functions, Triton's own among them."""
    from triton.runtime import interpreter

    def call(helper: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = helper.fn.__module__.startswith(("opsreg.", "triton."))
        with nullcontext() if is_ours else libdevice.interpreting(helper.fn):
            return _rewritten(helper.fn)(*args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(patch.object(kind, "__call__", call))
        for name, member in list(vars(tl.tensor).items()):
            if isinstance(member, kind):
                method = functools.partialmethod(lambda *a, _f=member, **k: _f(*a, **k))
                stack.enter_context(patch.object(tl.tensor, name, method))
        # Triton's own helpers reach the language through `core`, which a kernel's scope lacks.
        stack.callback(interpreter._patch_lang(tl.standard.cdiv.fn).restore)
        yield


def _watching_memory(launch: Launch) -> Any:
    def note(name: str, pointers: Any, _: Any) -> None:
        if name == "create_atomic_rmw" and pointers.get_element_ty().is_floating():
            launch.uses_float_atomics = True

    extents = [addresses.extent(x, x.data_ptr()) for x in launch.tensors]
    return addresses.watching(launch.kernel.fn.__name__, extents, note)

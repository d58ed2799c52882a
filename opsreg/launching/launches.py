"""A launch as data, how eager code makes it, and who is handed it otherwise."""

import contextvars
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from opsreg import _torch, _triton
from opsreg._torch import patches
from opsreg._triton import triton


@dataclass(frozen=True)
class Launch:
    """`kernel[grid](*args, **kwargs)`. `launch` says what the other fields mean."""

    kernel: Any
    grid: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    writes: Collection[str] | None = None
    ahead: Sequence[Mapping[str, Any]] = ()

    @property
    def given(self) -> dict[str, Any]:
        """Arguments and options by name."""
        return dict(zip(self.kernel.arg_names, self.args, strict=False), **self.kwargs)

    @property
    def is_tuned(self) -> bool:
        kernel = self.kernel
        while isinstance(kernel, triton.runtime.Heuristics):
            kernel = kernel.fn
        return isinstance(kernel, triton.runtime.Autotuner)

    def bound(self) -> "Launch":
        """With every argument by position, only options in `kwargs`, and three axes in the grid."""
        names = self.kernel.arg_names
        options = {name: x for name, x in self.kwargs.items() if name not in names}
        named = {name: x for name, x in self.kwargs.items() if name in names}
        (bound := self.kernel.signature.bind(*self.args, **named)).apply_defaults()
        grid = self.grid(bound.arguments) if callable(self.grid) else self.grid
        args = tuple(bound.arguments.values())
        return replace(self, grid=(*grid, 1, 1)[:3], args=args, kwargs=options)

    def alternatives(self, *, as_tuned: bool = False) -> "list[Launch]":
        """Bound launches of the bare kernel: one, or one for each configuration of an autotuner.

        With `as_tuned`, an autotuner that has chosen for such a launch gives only its choice.
        """
        kernel, kwargs = self.kernel, dict(self.kwargs)
        if isinstance(kernel, triton.runtime.Heuristics):
            for name, rule in kernel.values.items():
                kwargs[name] = rule(self.given | kwargs)
            return replace(self, kernel=kernel.fn, kwargs=kwargs).alternatives(as_tuned=as_tuned)
        if not isinstance(kernel, triton.runtime.Autotuner):
            return [self.bound()]
        kernel.nargs = dict(zip(kernel.arg_names, self.args, strict=False))
        configs = kernel.prune_configs(kwargs)
        if as_tuned and (choice := kernel.cache.get(self._tuning_key())) and choice in configs:
            configs = [choice]
        if any(config.pre_hook for config in configs):  # A graph has room for only one's effects.
            configs = configs[:1]
            (configs[0].pre_hook or id)(self.given | configs[0].all_kwargs())
        if (
            as_tuned and configs[1:]
        ):  # A launcher may go on to read it, and must not get an old one.
            vars(kernel).pop("best_config", None)
        elif as_tuned:
            kernel.best_config = configs[0]
        launches = (
            replace(self, kernel=kernel.fn, kwargs=kwargs | c.all_kwargs()) for c in configs
        )
        return [bare for one in launches for bare in one.alternatives()]

    def _tuning_key(self) -> tuple[Any, ...]:
        given = {name: x for name, x in self.given.items() if name in self.kernel.arg_names}
        keys = [given[name] for name in self.kernel.keys if name in given]
        sizes = (None if type(x) is torch.SymFloat else _torch.example_size(x) for x in keys)
        return *sizes, *(str(x.dtype) for x in given.values() if hasattr(x, "dtype"))

    def make(self) -> Any:
        """Through Triton, which builds the binary if need be. Gives that binary."""
        is_empty = not callable(self.grid) and 0 in self.grid
        if is_empty and not self.ahead:
            return None
        run, args = self.kernel.run, self.args
        binary = with_scratch(run, *args, grid=self.grid, warmup=is_empty, **self.kwargs)
        if self.ahead and binary is not None and binary not in _built_ahead_of:
            _built_ahead_of.add(binary)
            getattr(binary, "run", None)  # This loads it, for which Triton may compile some C.
            for others in self.ahead:
                run(grid=self.grid, warmup=True, **self.given | dict(others))
        return binary


Reader = Callable[[Launch], None]


class _State(threading.local):
    reader: Reader | None = None


_state = _State()
_built_ahead_of: "weakref.WeakSet[Any]" = weakref.WeakSet()


def launch(
    kernel: Any, grid: Any, /, *args: Any, writes: Any = None, ahead: Any = (), **kwargs: Any
) -> None:
    """`kernel[grid](*args, **kwargs)`, with memory for its descriptors and two more options.

    Args:
        writes: names of the parameters that the kernel writes through, or of a group's fields, as
            "out.start". The compiler finds a Triton kernel's itself, and takes a Gluon kernel to
            write all that its route may write.
        ahead: dicts with other values of some constants and options. The first eager launch builds
            those binaries too, even if its grid is empty, so that no later size has to wait.
    """
    (_state.reader or Launch.make)(Launch(kernel, grid, args, kwargs, writes, ahead))


@contextmanager
def read_by(reader: Reader | None) -> Iterator[None]:
    """Hands this thread's launches to `reader`, be they `launch(...)` or `kernel[grid](...)`."""

    def run(original: Any, kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if _state.reader is None:
            return original(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        return None if warmup else _state.reader(Launch(kernel, grid, args, kwargs))

    before, _state.reader = _state.reader, reader
    try:
        with patches.intercepting_launches(run) if reader and _triton.INSTALLED else nullcontext():
            yield
    finally:
        _state.reader = before


def is_read_by(reader: Reader) -> bool:
    return _state.reader is reader


def with_scratch(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls it with an allocator for TMA descriptors, and leaves the user's own alone."""
    context = contextvars.copy_context()
    context.run(triton.set_allocator, _allocate)
    return context.run(function, *args, **kwargs)


def _allocate(size: int, *_: Any) -> torch.Tensor:
    return _torch.empty_on_gpu((size,), (1,), torch.int8)

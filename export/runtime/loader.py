"""Loads a package."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opsreg import _torch
from opsreg._torch import packages
from opsreg.errors import ArgumentError, PackageError
from opsreg.export import manifest
from opsreg.export.manifest import archive, machine
from opsreg.export.runtime import structures
from opsreg.export.runtime.buckets import Buckets
from opsreg.export.runtime.checks import Checks
from opsreg.export.runtime.table import Room
from opsreg.export.runtime.updates import Update, Updates
from opsreg.nn.embedding.settings import check_budget


def load(
    path: str | os.PathLike[str],
    *,
    check_values: bool = True,
    buckets: Mapping[str, Sequence[int]] | None = None,
    spare_rows: int | None = None,
    gpu_budget: float | None = None,
) -> "Package":
    """The package at `path`, on the current GPU if it was built for one.

    A package holds native code, so load only those that you trust.

    Args:
        check_values: whether each call checks offsets, lengths and ids. On a GPU that waits for
            the inputs.
        buckets: turns on CUDA graphs. Each dynamic size that it names is padded to the next of
            its sizes, as in `{"tokens": [512, 1024]}`. Larger requests run without a graph.
        spare_rows: how many more ids each dynamic table can take before it must be built anew. By
            default a quarter of those that it has, and 1,024 more.
        gpu_budget: the most bytes of those tables' rows on the GPU. The others are in pinned host
            memory.
    """
    return Package(
        path,
        check_values=check_values,
        buckets=buckets,
        spare_rows=spare_rows,
        gpu_budget=gpu_budget,
    )


class Package:
    """Call it with the arguments that the model took, in order. Threads may share it."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        check_values: bool = True,
        buckets: Mapping[str, Sequence[int]] | None = None,
        spare_rows: int | None = None,
        gpu_budget: float | None = None,
    ) -> None:
        check_budget(gpu_budget)
        if not (spare_rows is None or (hasattr(spare_rows, "__index__") and spare_rows >= 0)):
            raise ArgumentError(f"spare_rows is {spare_rows!r}, but must be a count")
        path, before = Path(path), identity(Path(path))
        self._described = described = manifest.read(path)
        machine.check(path, described)
        archive.check(path, described.checksum)
        self._gpu = torch.cuda.current_device() if described.gpu else -1
        self._loader = loader = packages.loader(path, self._gpu)
        device = torch.device("cuda", self._gpu) if described.gpu else torch.device("cpu")
        with torch.inference_mode(False):
            self._updates = Updates(described, loader, path, Room(device, spare_rows, gpu_budget))
        self._wait()
        if identity(path) != before:
            raise PackageError(f"{path} was replaced while it was being loaded; load it again")
        self._checks, self._check_values = Checks(described, self._gpu), check_values
        self._written = [n for n, item in enumerate(described.tensors) if item.written]
        self._buckets = None if buckets is None else Buckets(described, buckets, loader.run)
        self._may_have_parts = described.format >= 4 and any(
            x.name.endswith("_values") for x in described.inputs
        )
        self._lock, self._updating = threading.Lock(), threading.Lock()
        self._thread = threading.local()
        self.manifest: Mapping[str, Any] = described.as_json()
        """As `opsreg inspect --json` prints it."""
        self.weights_version = 0
        """How many deltas and `state_dict`s it has taken."""

    @cached_property
    def _specs(self) -> list[Any]:
        """They name the classes of the arguments and results, which must have been imported."""
        try:
            return [*map(_torch.pytree.treespec_loads, self._loader.get_call_spec())]
        except NotImplementedError as error:
            raise PackageError(
                f"the package takes or gives a class that is not imported ({error}); import it, "
                "or call run() with the tensors by name"
            ) from None

    def __call__(self, *args: Any) -> Any:
        takes, gives = self._specs
        if self._may_have_parts:
            args = structures.plain(args)
        try:
            given = takes.flatten_up_to((args, {}))
        except ValueError as error:
            names = ", ".join(item.name for item in self._described.inputs)
            raise ArgumentError(
                f"the package takes {names}, but the arguments differ: {error}"
            ) from None
        return _torch.pytree.tree_unflatten(self._run(given), gives)

    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The same call by the manifest's names, and with only its tensors."""
        results = self._run(self._checks.by_name(inputs))
        outputs = zip(self._described.outputs, results, strict=True)
        return {item.name: x for item, x in outputs if item.dtype}

    def _run(self, given: Sequence[Any]) -> list[Any]:
        tensors = self._checks.tensors(given)
        sizes = self._checks.sizes(tensors)
        usable = [_as_compiled_for(x) for x in tensors]
        self._checks.apart(usable)

        def check() -> None:
            if self._check_values:
                self._checks.values(usable, sizes)

        self._enter_context()
        if self._buckets is None:
            check()
            with self._lock:
                results = self._loader.run(usable)
        else:
            with self._lock, self._on_its_gpu():
                results = self._buckets(usable, sizes, check)
        for n in self._written:
            if tensors[n].data_ptr() != usable[n].data_ptr():
                tensors[n].detach().copy_(usable[n])
        return results

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Copies in a model's new weights. A request sees all of the old ones or all of the new.

        Any dynamic table may be left out, and so may all the other weights.
        """
        self._update(lambda: self._updates.of_state_dict(state_dict))

    def apply(self, delta: str | os.PathLike[str]) -> None:
        """Takes a file of a `DeltaWriter`, or raises `DeltaError` and changes nothing.

        Requests go on meanwhile, and each sees all of it or none.
        """
        self._update(lambda: self._updates.of_delta(Path(delta)))

    def _update(self, staged: Callable[[], Update]) -> None:
        with self._updating, self._on_its_gpu(), torch.inference_mode(False), torch.no_grad():
            update = staged()
            with self._lock:
                self._wait()
                has_moved = self._updates.commit(update)
                self._wait()
                if self._buckets is not None:
                    self._buckets.clear() if has_moved else self._buckets.doubt()
                self.weights_version += 1

    def _enter_context(self) -> None:
        """Compiled code launches through the driver, which gives a new thread no context."""
        if not getattr(self._thread, "has_context", False):
            with self._lock:
                self._wait()
            self._thread.has_context = True

    def _on_its_gpu(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self._gpu) if self._described.gpu else nullcontext()

    def _wait(self) -> None:
        if self._described.gpu:
            torch.cuda.synchronize(self._gpu)


def _as_compiled_for(x: Tensor) -> Tensor:
    x = x.detach() if x.requires_grad else x
    aligned = x.is_contiguous() and x.data_ptr() % 16 == 0
    return x if aligned else x.clone(memory_format=torch.contiguous_format)


def identity(path: Path) -> tuple[int, ...] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None

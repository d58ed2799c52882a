"""Checks an op's declared axes in one process, by doing each rank's work in turn."""

from typing import Any

import torch

from opsreg._torch import pytree
from opsreg.declare import pin
from opsreg.errors import ArgumentError
from opsreg.lowering import distributed, validation
from opsreg.registry.call import Arguments
from opsreg.registry.entry import REFERENCE, Axis
from opsreg.testing.accuracy import NotRun, require
from opsreg.testing.trial import Trial, widened

_ERROR = 2**-16
"""Of the largest value. A reference may compute in float32."""


def shards(trial: Trial) -> None:
    """The ranks' results join to those of the whole, and so do their gradients."""
    arguments = widened(trial.arguments())
    expected = trial.expected(arguments)
    ways = [(axis, n) for axis in trial.entry.axes if (n := _ranks(axis, arguments))]
    if not ways:
        raise NotRun("no axis of this sample can be divided")
    for axis, ranks in ways:
        who = f"divided by {axis.name} among {ranks} ranks"
        try:
            with pin(REFERENCE):
                got = trial.evaluate(lambda **x: _joined(trial, axis, ranks, x), arguments)  # noqa: B023
        except (ArgumentError, RuntimeError) as error:
            raise AssertionError(f"{who}, it raises: {error}") from error
        for name, x in expected.items():
            bound = _ERROR * float(x.double().nan_to_num(0, 0, 0).abs().max()) if x.numel() else 0
            same = got[name].shape == x.shape
            require(
                same and torch.allclose(got[name].double(), x.double(), 0, bound, equal_nan=True),
                f"{who}, {name} differs from that of the whole",
            )


def _ranks(axis: Axis, arguments: Arguments) -> int | None:
    """The fewest that divide it."""
    sizes = distributed.sizes_of(axis, arguments)
    counts = range(2, min(sizes, default=0) + 1)
    return next((n for n in counts if all(size % n == 0 for size in sizes)), None)


def _joined(trial: Trial, axis: Axis, ranks: int, arguments: Arguments) -> Any:
    entry, dims = trial.entry, distributed.dims_of(axis, arguments)
    results = []
    for rank in range(ranks):
        parts = {key: arguments[key].chunk(ranks, dim)[rank] for key, dim in dims.items()}
        own = distributed.localized(entry, axis, {**arguments, **parts}, rank, ranks)
        results.append(validation.outputs_of(entry, trial.call(**own)))

    def join(dim: Any, *parts: Any) -> Any:
        if parts[0] is None:
            return None
        return torch.stack(parts).sum(0) if dim == "sum" else torch.cat(parts, dim)

    by_output = zip(axis.outputs, zip(*results, strict=True), strict=True)
    return [pytree.tree_map(lambda *x: join(dim, *x), *own) for dim, own in by_output]  # noqa: B023

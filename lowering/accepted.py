"""Checks the sizes of a kernel's call where the op has no fake, by what its reference accepts."""

from functools import partial
from typing import Any

import torch

from opsreg._torch import graphs
from opsreg.launching import numbers
from opsreg.launching.recording import is_recording
from opsreg.lowering import validation
from opsreg.registry.call import Arguments
from opsreg.registry.entry import Entry

_MOST_CONDITIONS = 8


class AcceptedSizes:
    """Of calls with the same static facts."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self._conditions: list[Any] = []
        """Tests of the sizes, under any of which the reference is known to run."""

    def require(self, arguments: Arguments) -> None:
        """A recording is left with the conditions as its guards, and not with exact sizes."""
        if not is_recording():
            validation.fake_outputs(self._entry, arguments)
            return
        sizes = [size for x in arguments.values() for size in _sizes(x)]
        if any(holds(sizes) for holds in self._conditions):
            return
        with graphs.no_torch_function():
            plain = {name: numbers.value_of(x) for name, x in arguments.items()}
            validation.fake_outputs(self._entry, plain)
            if len(self._conditions) < _MOST_CONDITIONS:
                reference = partial(self._entry.call, self._entry.reference)
                self._conditions.append(graphs.where_it_runs(reference, plain))
        if not self._conditions[-1](sizes):
            for size in sizes:
                numbers.fixed(size)


def _sizes(x: Any) -> tuple[Any, ...]:
    if isinstance(x, torch.Tensor):
        return tuple(x.shape)
    return (x,) if isinstance(x, int | float) and not isinstance(x, bool) else ()

"""Seeded inputs for an op's samples."""

import itertools
from typing import Any

import torch
from torch import Tensor

from opsreg.errors import DeclarationError
from opsreg.registry.entry import Entry


class Maker:
    """Makes tensors of the dtype and device under test, the same ones for the same seed."""

    def __init__(
        self, dtype: torch.dtype = torch.float32, device: str = "cpu", seed: int = 0
    ) -> None:
        self.dtype, self.device = dtype, device
        self._generator = torch.Generator().manual_seed(seed)

    def __call__(self, *shape: int, scale: float = 1.0) -> Tensor:
        """Normal random values."""
        return (scale * torch.randn(shape, generator=self._generator)).to(self.device, self.dtype)

    def randint(self, low: int, high: int, shape: tuple[int, ...]) -> Tensor:
        return torch.randint(low, high, shape, generator=self._generator).to(self.device)

    def integers(self, *values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.device)

    def random_offsets(self, batch: int, longest: int) -> Tensor:
        return self.offsets(*self.randint(1, longest + 1, (batch,)).tolist())

    def offsets(self, *lengths: int, start: int = 0) -> Tensor:
        return self.integers(*itertools.accumulate(lengths, initial=start))


def draw(entry: Entry, make: Maker) -> list[dict[str, Any]]:
    """Every sample of the op, with all its arguments by name."""
    drawn = list(entry.samples(make)) if entry.samples else []
    if not drawn:
        raise DeclarationError(f"{entry.name} has no samples; declare some with @op.samples")
    return [bound(entry, sample) for sample in drawn]


def bound(entry: Entry, sample: Any) -> dict[str, Any]:
    """A sample or a workload, with all the op's arguments by name."""
    try:
        if isinstance(sample, dict):
            return entry.bind((), sample)
        return entry.bind(sample if isinstance(sample, tuple) else (sample,), {})
    except TypeError as error:
        raise DeclarationError(f"a sample or workload does not fit {error}") from None

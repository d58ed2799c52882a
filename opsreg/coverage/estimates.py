"""Estimates of time, from the FLOPs and the bytes of each operator and a card's published rates.

They are for putting findings in order, and may be off by a factor of two or three.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from opsreg import _torch
from opsreg._torch import graphs, watching
from opsreg._torch.graphs import tensors_in
from opsreg.coverage import flops
from opsreg.export.building.sources import Place
from opsreg.targets import Target

# What the host spends, in ms.
EAGER_CALL, COMPILED_CALL = 0.008, 0.006
GRAPH_BREAK, OPAQUE_CALL = 0.05, 0.1
WAIT = 0.02
"""The round trip, during which the GPU is idle."""

_LEAST_KERNEL = 0.002
_REACHED = 0.7
"""Of the published rates."""
_LOOKUPS = ("embedding", "gather", "index", "index_select", "take")


class Card(NamedTuple):
    half: float
    """TFLOP/s of dense 16-bit products."""
    single: float
    memory: float
    """TB/s."""


# V100, T4, A100, A10, L40S, H100, B200 and RTX 5090. Any other is taken for the one before it.
_CARDS = {70: (125, 15.7, 0.9), 75: (65, 8.1, 0.32), 80: (312, 19.5, 2.0), 86: (125, 31, 0.6)}
_CARDS |= {89: (362, 91, 0.86), 90: (989, 67, 3.35), 100: (2250, 75, 8.0), 120: (210, 105, 1.8)}
_CPU = Card(1, 1, 0.1)


def card_of(target: Target) -> Card:
    known = [arch for arch in _CARDS if arch <= target.arch]
    return Card(*_CARDS[max(known)]) if known else _CPU


@dataclass(frozen=True)
class Step:
    """One kernel of an eager run."""

    name: str
    place: Place
    kind: Literal["product", "fusable", "other"]
    flops: float
    moved: float
    """Bytes."""
    dtype: torch.dtype = torch.float32
    shapes: tuple[tuple[int, ...], ...] = ()
    """Of its inputs, and last of its first output."""

    def ms(self, card: Card) -> float:
        rate = card.half if self.dtype.itemsize < 4 else card.single
        if self.dtype == torch.float32 and self.kind == "product" and _torch.tf32_enabled():
            rate = card.half / 2
        arithmetic = self.flops / rate if self.kind != "fusable" else 0
        return max(arithmetic / 1e9 / _REACHED, traffic_ms(self.moved, card), _LEAST_KERNEL)


def traffic_ms(moved: float, card: Card) -> float:
    return moved / card.memory / 1e9 / _REACHED


def size_of(x: Tensor) -> int:
    """In bytes, at the example's sizes. An expanded axis counts once."""
    sizes = zip(*(map(_torch.example_size, part) for part in (x.shape, x.stride())), strict=True)
    return math.prod((size for size, stride in sizes if stride), start=x.itemsize)


def step(
    operator: Any, args: Any, kwargs: Any, result: Any, place: Place, falls_back: bool
) -> Step | None:
    """None for a call that launches nothing."""
    name, outputs = graphs.bare_name(operator).removeprefix("aten::"), tensors_in(result)
    inputs = tensors_in((args, kwargs))
    is_free = operator.is_view or "empty" in name or name in ("_unsafe_view", "lift_fresh")
    if is_free or not outputs or any(x.layout != torch.strided for x in (*inputs, *outputs)):
        return None
    written = sum(map(size_of, outputs))
    read = sum(min(size_of(x), written) if name in _LOOKUPS else size_of(x) for x in inputs)
    is_product = watching.flops(operator, args, kwargs, result) is not None
    is_apart = falls_back or watching.is_opaque(operator) or "attention" in name
    kind: Any = "product" if is_product else "other" if is_apart else "fusable"
    shapes = tuple(tuple(map(_torch.example_size, x.shape)) for x in (*inputs, outputs[0]))
    count = flops.of_operator(operator, args, kwargs, result)
    return Step(name, place, kind, count, read + written, outputs[0].dtype, shapes)


def fused(steps: Iterable[Step]) -> list[Step]:
    """As Inductor leaves them: a run of fusable ones costs what its largest does."""
    runs = itertools.groupby(steps, lambda one: one.kind == "fusable")
    return [
        one
        for is_fusable, run in runs
        for one in ([max(run, key=lambda one: one.moved)] if is_fusable else run)
    ]


def device_ms(steps: Iterable[Step], card: Card) -> float:
    return sum(one.ms(card) for one in steps)


def wall_ms(steps: Sequence[Step], card: Card, host: float) -> float:
    """The host launches ahead of a GPU, so the slower of them decides."""
    return max(device_ms(steps, card), host * len(steps))

"""Joins requests into one, by the manifest's offsets and lengths, and parts its results again."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from opsreg.export.manifest import Manifest, Shape, conditions
from opsreg.export.manifest.rules import Part, Rule

Sizes = Mapping[str, int]
Tensors = Mapping[str, Any]
"""All of torch, or all of NumPy."""


class Joiner:
    """A *counted* size is a sum over the requests. They must have the same value of any other."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest, inputs = manifest, manifest.tensors
        firsts = (x.shape[0] for x in inputs if x.shape)
        self.counted = {symbol for size in firsts if size for symbol in size.factors}
        self._offsets = {x.name for x in inputs if (x.role or "").startswith("offsets")}
        self._totals = [rule for rule in manifest.rules if self._is_total(rule)]
        self._ends = {rule.terms[0][0].input: rule.limit for rule in self._totals}
        self._floats = [x.name for x in inputs if getattr(torch, x.dtype or "").is_floating_point]

    def _is_total(self, rule: Rule) -> bool:
        """Whether it says how many rows some lengths or offsets divide."""
        (part, factor), *others = rule.terms
        whole = (
            Part(part.input, start=-1) if part.input in self._offsets else Part(part.input, "sum")
        )
        is_rows = bool(rule.limit.factors) and not rule.limit.constant
        return not others and (part, factor) == (whole, 1) and rule.relation != ">=" and is_rows

    def obstacle(self) -> str | None:
        """Why the manifest alone rules joining out."""
        inputs = self._manifest.tensors
        for item in inputs:
            if item.written or item.keys:
                return f"{item.name} is {'written to' if item.written else 'ordered by key'}"
            if item.name in self._offsets and item.name not in self._ends:
                return f"no rule says whose rows {item.name} divides"
        shaped: list[Any] = [*inputs, *(x for x in self._manifest.outputs if x.dtype)]
        for item in shaped:
            if not self._is_by_rows(item.shape, item.name in self._offsets and item in inputs):
                return f"{item.name} does not grow along its first axis alone"
        divided = {s for size in self._ends.values() for s in size.factors}
        if len(self.counted - divided) != 1:
            return f"no offsets or lengths tie {' to '.join(sorted(self.counted))}"
        for rule in self._manifest.rules:
            is_ids = all(part == Part(part.input) for part, _ in rule.terms) and rule.limit.factors
            if is_ids and not rule.inputs <= self._ends.keys():
                return f"{min(rule.inputs)} counts rows of another input"
        return None

    def _is_by_rows(self, shape: Shape, is_offsets: bool) -> bool:
        if not shape or None in shape:
            return False
        first, *rest = (size for size in shape if size)
        is_counted = bool(first.factors) and first.factors.keys() <= self.counted
        is_apart = all(self.counted.isdisjoint(size.factors) for size in rest)
        return is_counted and first.constant == is_offsets and is_apart

    def suits(self, request: Tensors, sizes: Sizes) -> bool:
        """Of a valid request. Rows that no sequence owns, and NaN, could reach its neighbours."""
        for rule in self._totals:
            x = request[name := rule.terms[0][0].input]
            if name in self._offsets:
                if x[0] != 0 or x[-1] != rule.limit.at(sizes):
                    return False
            elif rule.relation != "==" and x.sum() != rule.limit.at(sizes):
                return False
        floats = (request[name] for name in self._floats)
        return all(
            (abs(x.float() if isinstance(x, Tensor) else x) < math.inf).all() for x in floats
        )

    def shared(self, sizes: Sizes) -> list[int]:
        return [sizes[symbol] for symbol in self._manifest.ranges if symbol not in self.counted]

    def total(self, each: Sequence[Sizes]) -> dict[str, int] | None:
        """The sizes of these requests as one, if they can be that."""
        total = {}
        for symbol, (_, high) in self._manifest.ranges.items():
            values = [sizes[symbol] for sizes in each]
            total[symbol] = sum(values) if symbol in self.counted else values[0]
            if total[symbol] > (high or total[symbol]):
                return None
            if symbol not in self.counted and len(set(values)) > 1:
                return None
        return None if conditions.breach(self._manifest.conditions, total) else total

    def join(self, requests: Sequence[Tensors], each: Sequence[Sizes]) -> dict[str, Any]:
        joined = {}
        for name in requests[0]:
            parts = [request[name] for request in requests]
            if name in self._offsets:
                starts = itertools.accumulate(self._ends[name].at(sizes) for sizes in each)
                parts[1:] = [x[1:] + start for x, start in zip(parts[1:], starts, strict=False)]
            joined[name] = (torch.cat if isinstance(parts[0], Tensor) else numpy.concatenate)(parts)
        return joined

    def split(self, results: Tensors, each: Sequence[Sizes]) -> list[Tensors]:
        rows: dict[str, Any] = {x.name: x.shape[0] for x in self._manifest.outputs if x.dtype}
        parts = []
        for name, x in results.items():
            ends = itertools.accumulate((rows[name].at(sizes) for sizes in each), initial=0)
            parts.append([x[start:end] for start, end in itertools.pairwise(ends)])
        return [dict(zip(results, own, strict=True)) for own in zip(*parts, strict=True)]

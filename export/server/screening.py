"""Checks many requests in a few passes over arrays, where `Checks` takes many for each.

It only vouches for requests. `Checks` decides of the others, and words their errors.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy
from numpy.typing import NDArray

from opsreg.export.manifest import Manifest, conditions
from opsreg.export.manifest.rules import BROKEN, Rule
from opsreg.export.manifest.sizes import Size

Arrays = Mapping[str, NDArray[Any]]


class Screen:
    """For requests that have the manifest's inputs, with their dtypes and numbers of axes."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest, self._symbols = manifest, list(manifest.ranges)
        self._names = [item.name for item in manifest.tensors]
        axes = [size for item in manifest.tensors for size in item.shape]
        alone = {min(x.factors): n for n, x in enumerate(axes) if x and len(x.factors) == 1}
        self._applies = None not in axes and bool(alone) and alone.keys() == manifest.ranges.keys()
        if self._applies:
            self._sources = [alone[symbol] for symbol in self._symbols]
            self._axes = numpy.array([self._row(size) for size in axes if size]).T
            own = self._axes[:, self._sources]
            self._factors, self._constants = own[:-1].diagonal(), own[-1]
            self._ranges = numpy.array([(a, b or 2**62) for a, b in manifest.ranges.values()]).T
        self._whole = [(rule, self._row(rule.limit)) for rule in manifest.rules if _is_whole(rule)]
        self._ruled = {name for rule, _ in self._whole for name in rule.inputs}
        self._others = [rule for rule in manifest.rules if not _is_whole(rule)]

    def _row(self, size: Size) -> list[int]:
        return [*(size.factors.get(symbol, 0) for symbol in self._symbols), size.constant]

    def __call__(self, requests: Sequence[Arrays]) -> list[dict[str, int] | None]:
        """The sizes of each request that is surely valid."""
        if not self._applies or len(requests) < 2:
            return [None] * len(requests)
        axes = numpy.array([[n for name in self._names for n in x[name].shape] for x in requests])
        sizes = (axes[:, self._sources] - self._constants) // self._factors
        extended = numpy.column_stack([sizes, numpy.ones(len(sizes), int)])
        is_valid = (extended @ self._axes == axes).all(1)
        is_valid &= ((sizes >= self._ranges[0]) & (sizes <= self._ranges[1])).all(1)
        columns = {name: _column(requests, name) for name in self._ruled}
        for rule, limit in self._whole:
            is_valid[_breakers(rule, columns, extended @ limit)] = False
        each = (dict(zip(self._symbols, own, strict=True)) for own in sizes.tolist())
        given = zip(is_valid, requests, each, strict=True)
        return [own if ok and self._obeys_others(x, own) else None for ok, x, own in given]

    def _obeys_others(self, request: Arrays, sizes: Mapping[str, int]) -> bool:
        values = {
            name: request[name].astype(float) for rule in self._others for name in rule.inputs
        }
        is_broken = any(rule.breach(values, sizes) for rule in self._others)
        return not (is_broken or conditions.breach(self._manifest.conditions, sizes))


def _is_whole(rule: Rule) -> bool:
    kinds = {part.kind if part.is_whole else None for part, _ in rule.terms}
    return kinds in ({"each"}, {"sum"})


def _column(requests: Sequence[Arrays], name: str) -> tuple[NDArray[Any], NDArray[Any]]:
    """All their elements in float64, in which no sum wraps around, and the request of each."""
    parts = [request[name] for request in requests]
    owners = numpy.arange(len(parts)).repeat([x.size for x in parts])
    return numpy.concatenate(parts, axis=None, dtype=float), owners


def _breakers(rule: Rule, columns: Mapping[str, Any], limits: Any) -> NDArray[Any]:
    terms = [(*columns[part.input], factor) for part, factor in rule.terms]
    if rule.terms[0][0].kind == "sum":
        total = sum(f * numpy.bincount(owners, x, len(limits)) for x, owners, f in terms)
        return BROKEN[rule.relation](total, limits)
    owners: Any = terms[0][1]
    if not all(numpy.array_equal(own, owners) for _, own, _ in terms[1:]):
        return numpy.arange(len(limits))
    limit: Any = limits[owners] if rule.limit.factors else rule.limit.constant
    return owners[BROKEN[rule.relation](sum(f * x for x, _, f in terms), limit)]

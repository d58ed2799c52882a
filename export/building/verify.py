"""Runs a fresh package beside its model, at the ends of its ranges and with padding."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opsreg.errors import ArgumentError, PackageError
from opsreg.export.building import requests, sources
from opsreg.export.building.lowered import Lowered
from opsreg.export.manifest import Manifest, conditions, machine
from opsreg.export.runtime import agreement, padding
from opsreg.export.runtime.checks import Checks
from opsreg.export.runtime.joining import Joiner
from opsreg.lowering import validation

Sizes = Mapping[str, int]
Request = dict[str, Tensor]
Run = Callable[[list[Tensor]], Sequence[Any]]
"""From the tensors among the inputs to the flattened results."""

_MOST_HOST_BYTES = 8 << 30
_LIVE_TENSORS = 8


class _Mismatch(Exception):
    pass


class Verifier:
    def __init__(
        self, manifest: Manifest, lowered: Lowered, example: list[Tensor], eager: Run, built: Run
    ) -> None:
        self._manifest, self._lowered, self._eager, self._built = manifest, lowered, eager, built
        self._example = {x.name: value for x, value in zip(manifest.tensors, example, strict=True)}
        self._sizes = dict(Checks(manifest, 0).sizes(example))
        gpu = next((x.device for x in example if x.is_cuda), None)
        free = machine.free_bytes(gpu or torch.device("cpu")) // 2
        self._budget = free if gpu else min(free, _MOST_HOST_BYTES)

    def verified(self) -> Manifest:
        """The manifest with what was found. Raises if the package is wrong."""
        manifest, points = self._manifest, [self._sizes]
        with _refusing(self._sizes):
            self._agrees(self._example, is_example=True)
        ranges = dict(manifest.ranges)
        for symbol, (low, high) in manifest.ranges.items():
            if low == 0:
                try:
                    points += self._first_agreeing(symbol, [0])
                except _Mismatch as reason:
                    ranges[symbol] = 1, high
                    warnings.warn(f"the package needs {symbol} >= 1: {reason}", stacklevel=4)
            larger = [n * max(self._sizes[symbol], 1) for n in (8, 4, 2)]
            highs = [n for n in (high, *larger) if n and n <= (high or n)]
            for values in ([max(low, 1)], highs):
                points += self._first_agreeing(symbol, values)
        unique = {tuple(point.items()): point for point in points}
        found = replace(manifest, ranges=ranges, verified=tuple(unique.values()))
        found = replace(found, paddable=self._paddable(), repeatable=self._is_repeatable())
        return replace(found, joinable=self._is_joinable(found))

    def _first_agreeing(self, symbol: str, values: Sequence[int]) -> list[dict[str, int]]:
        for value in values:
            for sizes, request in self._requests(symbol, value):
                if value == 0:
                    return [sizes] if self._agrees(request, is_empty=True) else []
                with _refusing(sizes):
                    if self._agrees(request):
                        return [sizes]
        return []

    def _requests(self, symbol: str, value: int) -> Iterator[tuple[dict[str, int], Request]]:
        """The other sizes are as in the example, else in proportion, else at their own ends."""
        ranges, scale = self._manifest.ranges, value / max(self._sizes[symbol], 1)
        for factor in (1, scale, math.inf, 0):
            others = {
                name: int(min(max(factor * size if size else 0, ranges[name][0], value > 0), high))
                for name, size in self._sizes.items()
                if (high := ranges[name][1] or 2**31)
            }
            sizes = others | {symbol: value}
            if self._fits(sizes) and (request := self._made(sizes)) is not None:
                yield sizes, request

    def _made(self, sizes: Sizes) -> Request | None:
        return requests.made(self._manifest, self._example, sizes)

    def _fits(self, sizes: Sizes) -> bool:
        largest = self._lowered.largest_bytes
        return _LIVE_TENSORS * (largest(sizes) - largest(self._sizes)) <= self._budget

    def _results(self, run: Run, request: Request) -> dict[str, Any]:
        """The outputs, and the inputs that it writes to."""
        manifest = self._manifest
        written = {x.name: request[x.name].clone() for x in manifest.tensors if x.written}
        results = run(list((request | written).values()))
        return written | {x.name: value for x, value in zip(manifest.outputs, results, strict=True)}

    def _agrees(self, request: Request, is_example: bool = False, is_empty: bool = False) -> bool:
        """False if the model refuses the request, which was only a guess at a valid one."""
        try:
            with validation.checked():
                expected = self._results(self._eager, request)
        except Exception as error:
            if is_example:
                cause = sources.summary(error)
                raise PackageError(f"the model fails on its example: {cause}") from error
            if is_empty and not isinstance(error, ArgumentError):
                raise _Mismatch(f"at 0 the model raises {sources.summary(error, 1)}") from error
            return False
        try:
            got = self._results(self._built, request)
        except torch.OutOfMemoryError:
            return False
        except RuntimeError as error:
            raise _Mismatch(f"it raises {sources.summary(error, 1)}") from error
        rerun = partial(self._results, self._eager, request)
        if difference := agreement.unexplained(got, expected, rerun, self._lowered.epsilon):
            raise _Mismatch(difference)
        return True

    def _is_repeatable(self) -> bool:
        first = self._results(self._built, self._example)
        written = {x.name: first[x.name] for x in self._manifest.tensors if x.written}
        again = self._results(self._built, self._example | written)
        return not agreement.difference(again, first, 0)

    def _is_joinable(self, manifest: Manifest) -> bool:
        """Rounding may tip a `topk` in one trial, but what a neighbour changes shows in all."""
        joiner = Joiner(manifest)
        if joiner.obstacle() or self._lowered.keeps_state:
            return False
        for divisors in (1, 2, 3), (2, 5), (3, 8):
            made = list(self._smaller(manifest, joiner, divisors))
            given, each = [request for request, _ in made], [sizes for _, sizes in made]
            if len(made) < 2 or not (total := joiner.total(each)) or not self._fits(total):
                continue
            if not requests.obeys(manifest.rules, joined := joiner.join(given, each), total):
                return False
            try:
                results = self._results(self._built, joined)
                alone = [self._results(self._built, request) for request in given]
            except RuntimeError:
                return False
            got = joiner.split({name: x for name, x in results.items() if x is not None}, each)
            tolerance = agreement.tolerance_of(self._lowered.epsilon)
            if not any(
                agreement.difference(*pair, tolerance) for pair in zip(got, alone, strict=True)
            ):
                return True
        return False

    def _smaller(
        self, manifest: Manifest, joiner: Joiner, divisors: Sequence[int]
    ) -> Iterator[tuple[Request, Sizes]]:
        """Requests with other sizes and values than one another."""
        for divisor in divisors:
            request: Request | None = self._example
            sizes = self._sizes
            if divisor > 1:
                sizes = {
                    s: max(n // divisor, manifest.ranges[s][0], 1) if s in joiner.counted else n
                    for s, n in sizes.items()
                }
                example = {name: x.roll(divisor, 0) for name, x in self._example.items()}
                request = requests.made(manifest, example, sizes)
            if request is not None and joiner.suits(request, sizes):
                yield request, sizes

    def _paddable(self) -> tuple[str, ...]:
        manifest = self._manifest
        if not manifest.capturable or self._lowered.keeps_state:
            return ()
        written = (size for x in manifest.tensors if x.written for size in x.shape)
        fixed = {symbol for size in written if size for symbol in size.factors}
        found = [s for s in self._sizes if s not in fixed and self._ignores_padding([s])]
        return tuple(found) if len(found) < 2 or self._ignores_padding(found) else ()

    def _ignores_padding(self, symbols: list[str]) -> bool:
        """Much padding must change nothing beyond rounding, and what it holds nothing at all."""
        manifest, ranges = self._manifest, self._manifest.ranges
        for divisor in (1, 4, 16):
            sizes = {s: max(n // divisor, ranges[s][0], 1) for s, n in self._sizes.items()}
            wide = sizes | {s: min(16 * sizes[s], ranges[s][1] or 2**31) for s in symbols}
            is_wide = all(wide[s] >= 2 * sizes[s] for s in symbols) and self._fits(wide)
            is_wide = is_wide and not conditions.breach(manifest.conditions, wide)
            if is_wide and (request := self._made(sizes)) is not None:
                break
        else:
            return False
        plain, noisy = (self._padded(request, wide, noise) for noise in (False, True))
        bounds = [rule for rule in manifest.rules if rule.relation != "=="]
        if not (requests.obeys(bounds, plain, wide) and requests.obeys(bounds, noisy, wide)):
            return False

        def padded_run(tensors: list[Tensor]) -> Sequence[Any]:
            return padding.cut(manifest, self._built(tensors), sizes)

        try:
            expected = self._results(self._built, request)
            got, again = (self._results(padded_run, padded) for padded in (plain, noisy))
        except RuntimeError:
            return False
        is_moved = agreement.difference(got, expected, self._lowered.epsilon**0.5)
        return not (is_moved or agreement.difference(again, got, 0))

    def _padded(self, request: Request, sizes: Sizes, noise: bool) -> Request:
        padded = {}
        for item in self._manifest.tensors:
            x, fill = request[item.name], padding.filler(self._manifest, item)
            room = x.new_empty(padding.shape_at(item.shape, sizes))
            padding.pad([(room, x, fill)])
            if noise and x.numel() and room.shape != x.shape:
                if x.is_floating_point():
                    room.copy_(8 * x.abs().max().nan_to_num(1, 1) * torch.randn_like(room.float()))
                elif (item.role or "").startswith("ids") and fill == 0:
                    room.copy_(x.max())
                padding.corner(room, x.shape).copy_(x)
            padded[item.name] = room
        return padded


@contextmanager
def _refusing(sizes: Sizes) -> Iterator[None]:
    try:
        yield
    except _Mismatch as error:
        at = ", ".join(f"{symbol} = {size}" for symbol, size in sizes.items()) or "the example"
        raise PackageError(f"the package differs from the model at {at}: {error}") from error

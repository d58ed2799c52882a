"""Runs a fresh package beside its model, at the ends of its ranges and with padding."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opsreg import _torch
from opsreg.errors import ArgumentError, PackageError
from opsreg.export import conditions, machine, padding, requests, sources
from opsreg.export.checks import Checks
from opsreg.export.lowered import Lowered
from opsreg.export.manifest import Manifest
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
        manifest, points = self._manifest, []
        with _refusing(self._sizes):
            try:
                self._agrees(self._example, is_example=True)
                points.append(self._sizes)
            except _Unjudged as reason:
                warnings.warn(f"the package was not verified: {reason}", stacklevel=4)
                return manifest
        ranges = dict(manifest.ranges)
        for symbol, (low, high) in manifest.ranges.items():
            if low == 0:
                try:
                    points += self._first_agreeing(symbol, [0])
                except (_Mismatch, _Unjudged) as reason:
                    ranges[symbol] = 1, high
                    warnings.warn(f"the package needs {symbol} >= 1: {reason}", stacklevel=4)
            larger = [n * max(self._sizes[symbol], 1) for n in (8, 4, 2)]
            highs = [n for n in (high, *larger) if n and n <= (high or n)]
            for values in ([max(low, 1)], highs):
                points += self._first_agreeing(symbol, values)
        unique = {tuple(point.items()): point for point in points}
        found = replace(manifest, ranges=ranges, verified=tuple(unique.values()))
        return replace(found, paddable=self._paddable())

    def _first_agreeing(self, symbol: str, values: Sequence[int]) -> list[dict[str, int]]:
        for value in values:
            for sizes, request in self._requests(symbol, value):
                if value == 0:
                    return [sizes] if self._agrees(request, is_empty=True) else []
                with _refusing(sizes):
                    try:
                        if self._agrees(request):
                            return [sizes]
                    except _Unjudged:
                        continue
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
        if (difference := self._difference(got, expected)) is None:
            return True
        if self._lowered.makes_choices:
            raise _Unjudged(f"{difference}, but the model sorts, rounds or compares floats")
        nudged = {name: _nudged(x, self._lowered.epsilon) for name, x in request.items()}
        if self._difference(self._results(self._eager, nudged), expected, share=1 / 4):
            raise _Unjudged("the model's own results change by chance or with rounding")
        raise _Mismatch(difference)

    def _difference(
        self, got: Mapping[str, Any], expected: Mapping[str, Any], share: float = 1
    ) -> str | None:
        tolerance = share * self._lowered.epsilon**0.5
        for name, want in expected.items():
            if isinstance(want, Tensor) and (problem := _differs(got[name], want, tolerance)):
                return f"{name} {problem}"
        return None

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
        return not (self._difference(got, expected) or self._difference(again, got, share=0))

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


class _Unjudged(Exception):
    """The results differ, but so could those of a right package."""


@contextmanager
def _refusing(sizes: Sizes) -> Iterator[None]:
    try:
        yield
    except _Mismatch as error:
        at = ", ".join(f"{symbol} = {size}" for symbol, size in sizes.items()) or "the example"
        raise PackageError(f"the package differs from the model at {at}: {error}") from error


def _nudged(x: Tensor, epsilon: float) -> Tensor:
    if not x.is_floating_point():
        return x
    return (x.double() * (1 + epsilon * torch.randn_like(x, dtype=torch.float64))).to(x.dtype)


def _differs(got: Any, want: Tensor, tolerance: float) -> str | None:
    """`tolerance` is a share of the largest finite element."""
    if not isinstance(got, Tensor) or (got.shape, got.dtype) != (want.shape, want.dtype):
        shown = [_torch.pytree.tree_map_only(Tensor, _kind, x) for x in (got, want)]
        return "is {}, but should be {}".format(*shown)
    if not (want.is_floating_point() or want.is_complex()):
        return None if torch.equal(got, want) else f"differs in {int((got != want).sum())} elements"
    if want.numel() == 0:
        return None
    got, want = (x.float() if x.itemsize < 4 else x for x in (got, want))
    scale = float(want.abs().nan_to_num(0, 0).max())
    if torch.allclose(got, want, rtol=0, atol=tolerance * scale, equal_nan=True):
        return None
    return f"is off by {float((got - want).abs().max()):.3g}, where the largest is {scale:.3g}"


def _kind(x: Tensor) -> str:
    return f"{x.dtype}{list(x.shape)}"

"""A segmented polynomial is a sum of paths, each an einsum over one segment of some operands."""

import functools
import itertools
import json
import math
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from opsreg.errors import ArgumentError

FORMAT = 1
MOST_OPERANDS, MOST_DEGREE, MOST_PATHS = 64, 16, 200_000
LARGEST_OPERAND, LONGEST_TEXT = 2**28, 2**25

Shape = tuple[int, ...]


class Factor(NamedTuple):
    operand: int
    """Operands number the inputs, and then the outputs."""
    segment: int
    subscripts: str


class Path(NamedTuple):
    inputs: tuple[Factor, ...]
    output: Factor
    subscripts: str
    """Of the coefficients."""
    coefficients: tuple[float, ...]
    """In row-major order."""


@dataclass(frozen=True, eq=False)
class Polynomial:
    """Each operand is a row of consecutive segments, given here by their shapes."""

    inputs: tuple[tuple[Shape, ...], ...]
    outputs: tuple[tuple[Shape, ...], ...]
    paths: tuple[Path, ...]

    def __post_init__(self) -> None:
        _at_most("operands", len(self.operands), MOST_OPERANDS)
        _at_most("paths", len(self.paths), MOST_PATHS)
        if not (self.inputs and self.outputs):
            raise ArgumentError("the polynomial must have an input and an output")
        for shape in itertools.chain(*self.operands):
            if not all(type(n) is int and 0 <= n <= LARGEST_OPERAND for n in shape):
                raise ArgumentError(f"the polynomial has a segment of shape {list(shape)}")
        _at_most("elements in an operand", max(self.sizes), LARGEST_OPERAND)
        for number, path in enumerate(self.paths):
            if problem := self._problem_of(path):
                raise ArgumentError(f"path {number} of the polynomial {problem}")

    @cached_property
    def operands(self) -> tuple[tuple[Shape, ...], ...]:
        return self.inputs + self.outputs

    @cached_property
    def offsets(self) -> list[list[int]]:
        """Where each segment of each operand starts, and then where the last ends."""
        return [[*itertools.accumulate(map(math.prod, x), initial=0)] for x in self.operands]

    @cached_property
    def sizes(self) -> list[int]:
        return [offsets[-1] for offsets in self.offsets]

    @cached_property
    def read(self) -> frozenset[int]:
        """The inputs that some path reads."""
        return frozenset(factor.operand for path in self.paths for factor in path.inputs)

    @cached_property
    def products(self) -> int:
        """The multiply-adds for one element, at one for each term of each path's einsum."""
        return sum(
            math.prod(n for x, n in self.extents(path).items() if x not in path.subscripts)
            * sum(map(bool, path.coefficients))
            for path in self.paths
        )

    def shape(self, factor: Factor) -> Shape:
        return self.operands[factor.operand][factor.segment]

    def extents(self, path: Path) -> dict[str, int]:
        factors = (*path.inputs, path.output)
        return {x: n for f in factors for x, n in zip(f.subscripts, self.shape(f), strict=True)}

    @cached_property
    def text(self) -> str:
        """JSON, which is how an op takes a polynomial and an exported program stores it."""
        fields = {"inputs": self.inputs, "outputs": self.outputs, "paths": self.paths}
        text = json.dumps({"format": FORMAT, **fields}, separators=(",", ":"))
        _at_most("characters as text", len(text), LONGEST_TEXT)
        return text

    @staticmethod
    @functools.lru_cache(256)
    def from_text(text: str) -> "Polynomial":
        _at_most("characters as text", len(text), LONGEST_TEXT)
        try:
            fields = json.loads(text)
            if (version := fields["format"]) != FORMAT:
                raise ArgumentError(
                    f"the polynomial has format {version!r}, but this opsreg reads {FORMAT}"
                )
            inputs, outputs = (
                tuple(tuple(map(tuple, segments)) for segments in fields[side])
                for side in ("inputs", "outputs")
            )
            paths = tuple(
                Path(tuple(Factor(*x) for x in factors), Factor(*output), letters, tuple(values))
                for factors, output, letters, values in fields["paths"]
            )
            return Polynomial(inputs, outputs, paths)
        except ArgumentError:
            raise
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
            raise ArgumentError(
                f"polynomial is not the text of one ({type(error).__name__}: {error})"
            ) from None

    @staticmethod
    def from_descriptor(descriptor: Any) -> "Polynomial":
        """From a `SegmentedPolynomial` or an `EquivariantPolynomial` of `cuequivariance`."""
        source = getattr(descriptor, "polynomial", descriptor)
        if not hasattr(source, "operations"):
            raise ArgumentError(
                f"polynomial is of type {type(descriptor).__name__}, but must be a "
                "cuequivariance.SegmentedPolynomial"
            )
        inputs, outputs = (
            tuple(tuple(tuple(map(int, shape)) for shape in x.segments) for x in side)
            for side in (source.inputs, source.outputs)
        )
        paths = []
        for operation, product in source.operations:
            letters, buffers = product.subscripts, [*map(int, operation.buffers)]
            for path in product.paths:
                parts = buffers, map(int, path.indices), map(str, letters.operands)
                *factors, output = sorted(map(Factor, *parts))
                values = tuple(map(float, path.coefficients.flat))
                paths.append(Path(tuple(factors), output, str(letters.coefficients), values))
        return Polynomial(inputs, outputs, _merged(paths))

    def derivative(self, wanted: Sequence[int]) -> "Polynomial":
        """From the inputs and the outputs' gradients, to the gradients of the `wanted` inputs."""
        places = {operand: len(self.operands) + n for n, operand in enumerate(wanted)}

        def paths() -> Iterator[Path]:
            for path in self.paths:
                for n, factor in enumerate(path.inputs):
                    if factor.operand in places:
                        others = *path.inputs[:n], *path.inputs[n + 1 :], path.output
                        gradient = factor._replace(operand=places[factor.operand])
                        yield path._replace(inputs=others, output=gradient)

        return Polynomial(self.operands, tuple(self.inputs[n] for n in wanted), _merged(paths()))

    def transposed(self, operands: Iterable[int]) -> "Polynomial":
        """With the first axis of each segment of those operands moved to the end."""
        chosen = set(operands)

        def turned(operand: int, axes: Any) -> Any:
            return axes[1:] + axes[:1] if operand in chosen else axes

        def factor(x: Factor) -> Factor:
            return x._replace(subscripts=turned(x.operand, x.subscripts))

        shapes = tuple(tuple(turned(n, x) for x in own) for n, own in enumerate(self.operands))
        paths = tuple(
            path._replace(inputs=tuple(map(factor, path.inputs)), output=factor(path.output))
            for path in self.paths
        )
        return Polynomial(shapes[: len(self.inputs)], shapes[len(self.inputs) :], paths)

    def _problem_of(self, path: Path) -> str:
        if len(path.inputs) > MOST_DEGREE:
            return f"has {len(path.inputs)} factors, but may have at most {MOST_DEGREE}"
        inputs, extents = range(len(self.inputs)), dict[str, int]()
        outputs = range(len(self.inputs), len(self.operands))
        for factor, allowed in (*((x, inputs) for x in path.inputs), (path.output, outputs)):
            operand, segment, letters = factor
            if type(operand) is not int or operand not in allowed:
                return f"names operand {operand!r}, where it needs one in {allowed}"
            if type(segment) is not int or not 0 <= segment < len(self.operands[operand]):
                return f"names segment {segment!r}, which operand {operand} lacks"
            if not _are_letters(letters) or len(letters) != len(shape := self.shape(factor)):
                return f"has the subscripts {letters!r} for the shape {list(self.shape(factor))}"
            for letter, extent in zip(letters, shape, strict=True):
                if extents.setdefault(letter, extent) != extent:
                    return f"gives {letter} the extents {extents[letter]} and {extent}"
        if not _are_letters(path.subscripts) or not extents.keys() >= set(path.subscripts):
            return f"has coefficients over {path.subscripts!r}, which its segments lack"
        if len(path.coefficients) != (due := math.prod(extents[x] for x in path.subscripts)):
            return f"has {len(path.coefficients)} coefficients, but needs {due}"
        if not all(type(c) in (int, float) and math.isfinite(c) for c in path.coefficients):
            return "has a coefficient that is not a finite number"
        return ""


def _are_letters(text: Any) -> bool:
    is_plain = type(text) is str and re.fullmatch("[a-z]{0,8}", text)
    return bool(is_plain) and len(set(text)) == len(text)


def _at_most(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise ArgumentError(f"the polynomial has {count:,} {what}, but may have at most {limit:,}")


def _merged(paths: Iterable[Path]) -> tuple[Path, ...]:
    """Paths that differ only in their factors' order or their coefficients become one."""
    sums: dict[Any, tuple[float, ...]] = {}
    for inputs, output, letters, values in paths:
        key = tuple(sorted(inputs)), output, letters
        sums[key] = tuple(map(operator.add, sums[key], values)) if key in sums else values
    return tuple(Path._make((*key, values)) for key, values in sums.items() if any(values))

"""Segmented polynomials, with their gathers and scatters."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsreg.declare import op
from opsreg.errors import ArgumentError
from opsreg.kernels.equivariant import launcher, stages, terms
from opsreg.ops.equivariant import examples
from opsreg.ops.equivariant.formula import contracted
from opsreg.ops.expect import FLOATS, INTEGERS, Shapes, at_least, fails, fits_int32
from opsreg.ops.ranges import widened
from opsreg.polynomials import OWN, SHARED, Indexing, Polynomial, Row
from opsreg.registry.call import Call
from opsreg.registry.entry import Bound
from opsreg.registry.requirements import Requirement, gpu


@op("opsreg::segmented_polynomial")
def segmented_polynomial(
    inputs: list[Tensor], polynomial: str, indexing: str, indices: list[Tensor], rows: list[int]
) -> list[Tensor]:
    """Evaluates a polynomial, given as its text, for each of E elements. Operands are [rows, size].

    `indexing`, such as `"e,0,s->1"`, says which row of each input an element reads, and to which
    row of each output it adds. `e` is its own, and `s` the only one, which all share.
    A number n stands for `indices[n]` [E]. `rows` has the height of each indexed output.
    Arithmetic is in at least float32. An index out of range makes every result NaN.
    """
    call = _read(inputs, polynomial, indexing, indices, rows)
    # An index out of range goes to a spare row, which even an operand with no rows then has.
    clamped: list[Tensor | None] = [None] * len(call.rows)
    is_valid = inputs[0].new_ones((), dtype=torch.bool)
    for n, (row, height) in enumerate(zip(call.rows, call.heights, strict=True)):
        if isinstance(row, int):
            is_inside = (indices[row] >= 0) & (indices[row] < height)
            clamped[n] = indices[row].long().where(is_inside, height)
            is_valid = is_valid & is_inside.all()

    def gathered(x: Tensor, row: Row, index: Tensor | None) -> Tensor:
        if index is None:
            return x[0] if row == SHARED else x
        return torch.cat([x, x.new_zeros(1, x.shape[1])]).index_select(0, index)

    def scattered(x: Tensor, row: Row, index: Tensor | None, height: Any) -> Tensor:
        x = x.expand(call.count, x.shape[-1])
        if index is None:
            return x.sum(0, keepdim=True) if row == SHARED else x
        return x.new_zeros(height + 1, x.shape[1]).index_add(0, index, x)[:height]

    first = len(inputs)
    values = contracted(call.polynomial, [*map(gathered, map(widened, inputs), call.rows, clamped)])
    outputs = map(scattered, values, call.rows[first:], clamped[first:], call.heights[first:])
    spoiling = torch.where(is_valid, 1.0, torch.nan)
    return [(x * spoiling).to(inputs[0].dtype).contiguous() for x in outputs]


class _Read(NamedTuple):
    polynomial: Polynomial
    rows: tuple[Row, ...]
    count: Any
    heights: list[Any]
    """Of every operand."""


def _read(inputs: Any, polynomial: str, indexing: str, indices: Any, rows: Any) -> _Read:
    parsed, own = _parsed(polynomial, indexing)
    setting = [*indices, *(x for x, row in zip(inputs, own, strict=False) if row == OWN)]
    count, given = setting[0].shape[0] if setting else 1, iter(rows)
    heights = [x.shape[0] for x in inputs]
    heights += [
        count if x == OWN else 1 if x == SHARED else next(given) for x in own[len(inputs) :]
    ]
    return _Read(parsed, own, count, heights)


def _parsed(polynomial: str, indexing: str) -> tuple[Polynomial, tuple[Row, ...]]:
    parsed = Polynomial.from_text(polynomial)
    return parsed, Indexing.of(indexing, len(parsed.inputs), len(parsed.outputs)).operands


@segmented_polynomial.fake
def _(inputs: Any, polynomial: str, indexing: str, indices: Any, rows: Any) -> list[Tensor]:
    parsed, own = _parsed(polynomial, indexing)
    first, shapes = len(parsed.inputs), Shapes()
    if len(inputs) != first:
        raise ArgumentError(f"inputs has {len(inputs)} tensors, but the polynomial takes {first}")
    if {row for row in own if isinstance(row, int)} != {*range(len(indices))}:
        raise ArgumentError(
            f"indices has {len(indices)} tensors, but indexing is {indexing!r}, "
            "and must name each of them and no other"
        )
    if len(rows) != (due := sum(isinstance(row, int) for row in own[first:])):
        raise ArgumentError(f"rows has {len(rows)} sizes, but {due} outputs are indexed")
    for n, height in enumerate(rows):
        at_least(f"rows[{n}]", height, 0)
    for n, index in enumerate(indices):
        shapes.expect(f"indices[{n}]", index, "elements", INTEGERS)
        fits_int32("the count of elements", index.shape[0])
    for n, (x, row, size) in enumerate(zip(inputs, own, parsed.sizes, strict=False)):
        layout = f"{'elements' if row == OWN else f'rows{n}'} size{n}"
        shapes.expect(f"inputs[{n}]", x, layout, "inputs[0]" if n else FLOATS)
        if fails(x.shape[1] == size) or (row == SHARED and fails(x.shape[0] == 1)):
            shape = f"[{1 if row == SHARED else 'rows'}, {size}]"
            raise ArgumentError(f"inputs[{n}] has shape {list(x.shape)}, but must be {shape}")
    heights = _read(inputs, polynomial, indexing, indices, rows).heights
    return [*map(inputs[0].new_empty, zip(heights[first:], parsed.sizes[first:], strict=True))]


@segmented_polynomial.bounds
def _(inputs: Any, polynomial: str, indexing: Any, indices: Any, rows: Any) -> Iterator[Bound]:
    call = _read(inputs, polynomial, indexing, indices, rows)
    for n, (row, height) in enumerate(zip(call.rows, call.heights, strict=True)):
        if isinstance(row, int):
            operand = f"inputs[{n}]" if n < len(inputs) else f"output {n - len(inputs)}"
            yield Bound(f"indices[{row}]", indices[row], height - 1, f"the last row of {operand}")


@functools.lru_cache(256)
def _derivative(polynomial: str, indexing: str, wanted: tuple[int, ...]) -> Any:
    """Its text and indexing, the operands that it reads, and the inputs that it scatters to."""
    parsed, own = _parsed(polynomial, indexing)
    derivative, spelt = parsed.derivative(wanted), Indexing.spelt(own, [own[n] for n in wanted])
    scattered = [n for n in wanted if isinstance(own[n], int)]
    return derivative.text, spelt, derivative.read, scattered


def _backward(
    grads: Sequence[Tensor],
    inputs: list[Tensor],
    polynomial: str,
    indexing: str,
    indices: list[Tensor],
    needs_grad: tuple[str, ...],
) -> dict[str, Tensor]:
    """Another polynomial, whose indices follow their operands."""
    wanted = tuple(n for n in range(len(inputs)) if f"inputs[{n}]" in needs_grad)
    text, spelt, read, scattered = _derivative(polynomial, indexing, wanted)
    operands = [x if n in read else x.detach() for n, x in enumerate([*inputs, *grads])]
    rows = torch.Size([inputs[n].shape[0] for n in scattered])
    found = segmented_polynomial(operands, text, spelt, indices, rows)  # type: ignore[arg-type]
    return {f"inputs[{n}]": x for n, x in zip(wanted, found, strict=True)}


def _launch(with_products: bool, inputs: Any, indices: Any, call: _Read) -> list[Tensor]:
    heights = call.heights[len(inputs) :]
    given = call.polynomial, call.rows, inputs, indices, call.count, heights
    return launcher.evaluate(*given, with_products=with_products)


def _has_products(call: Call) -> bool:
    return stages.has_products(*_parsed(call["polynomial"], call["indexing"]))


_NEEDS = (
    gpu(),
    Requirement(
        lambda call: terms.unrolled(Polynomial.from_text(call["polynomial"])) is not None,
        f"the polynomial unrolls to over {terms.MOST_TERMS:,} terms, "
        f"or a path has over {terms.MOST_AXES} axes beside those of its coefficients",
    ),
)
_PAYS = Requirement(_has_products, "no path multiplies by a shared matrix", advisory=True)
_OPTIONS: dict[str, Any] = {"backward": _backward, "made_of_ops": True, "replay": True}


@segmented_polynomial.kernel("triton", requires=_NEEDS, **_OPTIONS)
def _(inputs: Any, polynomial: str, indexing: Any, indices: Any, rows: Any) -> list[Tensor]:
    return _launch(False, inputs, indices, _read(inputs, polynomial, indexing, indices, rows))


@segmented_polynomial.kernel("triton_blocks", requires=[*_NEEDS, _PAYS], **_OPTIONS)
def _(inputs: Any, polynomial: str, indexing: Any, indices: Any, rows: Any) -> list[Tensor]:
    return _launch(True, inputs, indices, _read(inputs, polynomial, indexing, indices, rows))


segmented_polynomial.samples(examples.samples)


@segmented_polynomial.flops
def _(inputs: Any, polynomial: str, indexing: Any, indices: Any, rows: Any) -> Any:
    parsed, _, count, _ = _read(inputs, polynomial, indexing, indices, rows)
    return 2 * count * parsed.products

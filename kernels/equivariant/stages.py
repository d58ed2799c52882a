"""Divides a polynomial's terms among up to three kernels, and says how each output is written."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opsreg.kernels.equivariant import blocks, channels
from opsreg.kernels.equivariant.problem import Part, Problem, Write, Writes
from opsreg.kernels.equivariant.source import Generated, generate
from opsreg.kernels.equivariant.terms import Term, unrolled
from opsreg.polynomials import OWN, SHARED, Polynomial, Row

_REGISTERS = 168
"""With one more, a multiprocessor would hold 8 warps in place of 12."""


class Tiling(NamedTuple):
    """A tile's elements are a multiple of `least`, and give each multiprocessor `programs`."""

    least: int
    most: int
    programs: int


class Stage(NamedTuple):
    code: Generated
    tiling: Tiling
    options: dict[str, int]


@functools.lru_cache(256)
def group_of(polynomial: Polynomial, rows: tuple[Row, ...]) -> int | None:
    """The index whose operands cost most to move for each element, if holding them pays."""
    costs = Counter[Row]()
    for operand, (row, size) in enumerate(zip(rows, polynomial.sizes, strict=True)):
        is_output = operand >= len(polynomial.inputs)
        costs[row] += size * (operand in polynomial.read or is_output * (1 if row == OWN else 3))
    indices = [row for row, _ in costs.most_common() if isinstance(row, int)]
    return indices[0] if indices and 2 * costs[indices[0]] > costs[OWN] else None


@functools.lru_cache(256)
def has_products(polynomial: Polynomial, rows: tuple[Row, ...]) -> bool:
    problem = Problem(polynomial, rows, group_of(polynomial, rows), 4, False, 0, 0)
    return any(blocks.product_of(problem, term) for term in unrolled(polynomial) or ())


@functools.lru_cache(256)
def stages_of(problem: Problem, with_products: bool) -> tuple[list[Stage], Writes]:
    """An output that is stored, and not added to, has its whole row stored."""
    kinds: dict[bool, list[Term]] = {True: [], False: []}
    for term in unrolled(problem.polynomial) or ():
        kinds[with_products and blocks.product_of(problem, term) is not None].append(term)
    applied, outer = blocks.divide(problem, kinds[True])
    rest = [*channels.divide(problem, kinds[False])]
    writes = dict(_writes(problem, [*applied, *outer, *rest], outer))

    least = max((part.elements for part in rest), default=1)
    holds = problem.group is not None or SHARED in problem.rows[len(problem.polynomial.inputs) :]
    is_dense = any(channels.is_dense(part.terms) for part in rest)
    warp = {"num_warps": 1} | ({} if is_dense else {"maxnreg": _REGISTERS})
    matrix = {"num_warps": 4, "num_stages": 3}
    jit = "@gluon.jit" if problem.gluon else "@triton.jit"
    every: list[tuple[str, str, Sequence[Part], Tiling, dict[str, int]]] = [
        ("applied", "@triton.jit", applied, Tiling(blocks.ELEMENTS, blocks.ELEMENTS, 1), matrix),
        ("outer", "@triton.jit", outer, Tiling(128, 2**13, 8), matrix),
        ("channels", jit, rest, Tiling(least, least * (2**10 if holds else 8), 32), warp),
    ]
    return [
        Stage(generate(f"polynomial_{kind}", decorator, problem, writes, parts), tiling, options)
        for kind, decorator, parts, tiling, options in every
        if parts
    ], writes


def _writes(
    problem: Problem, parts: list[Part], outer: Sequence[Part]
) -> Iterator[tuple[int, Write]]:
    added = {operand for part in parts for operand in part.contested}
    added |= {slot.operand for part in outer for slot in part.outputs}
    slots = [item for part in parts for item in part.outputs.items()]
    for operand in range(len(problem.polynomial.inputs), len(problem.rows)):
        own = [(slot.offset, size) for slot, size in slots if slot.operand == operand]
        is_whole = sum(size for _, size in own) == problem.polynomial.sizes[operand]
        is_once = own and is_whole and len(dict(own)) == len(own) and operand not in added
        if is_once and problem.rows[operand] == OWN:
            yield operand, Write.STORE
        elif is_once and problem.rows[operand] == problem.group and not problem.deterministic:
            yield operand, Write.STORE_IF_ALONE
        else:
            yield operand, Write.ADD

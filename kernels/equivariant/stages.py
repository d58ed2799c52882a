"""Divides a polynomial's terms among up to three kernels, and writes their source."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from opsreg._triton import gl, gluon
from opsreg.kernels.equivariant import blocks, channels, groups
from opsreg.kernels.equivariant.problem import Part, Problem, Write, Writes, indented
from opsreg.kernels.equivariant.terms import Term, unrolled
from opsreg.kernels.products import multiply_now
from opsreg.launching import kernel_from_source
from opsreg.polynomials import OWN, SHARED, Polynomial, Row

_HELPERS = {name: getattr(groups, name) for name in ("element_at", "row_at", "tile_of")}
_HELPERS |= {"gl": gl, "gluon": gluon, "multiply_now": multiply_now}
_SIZES = "count", "size", "first", "tasks", "turns"
CAP = 0
PROGRAMS, OUTER_PROGRAMS, WARPS, STAGES = 32, 8, 4, 3


class Tiling(NamedTuple):
    """A tile's elements are a multiple of `least`, chosen to give each multiprocessor `programs`."""

    least: int
    most: int
    programs: int


@dataclass(frozen=True)
class Stage:
    kernel: Any
    operands: tuple[int, ...]
    """Those that it takes. It takes every index."""
    tiling: Tiling
    options: dict[str, int]
    spans: tuple[tuple[int, int, bool], ...]
    """Each part's first task, its count of tasks, and whether they may run together."""

    @property
    def tasks(self) -> int:
        return sum(self.spans[-1][:2])


@dataclass(frozen=True)
class Stages:
    problem: Problem
    stages: tuple[Stage, ...]
    writes: Writes
    """A `STORE` or a `STORE_IF_ALONE` covers its whole row."""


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
    problem = Problem(polynomial, rows, group_of(polynomial, rows), 4, False, 0, False)
    return any(blocks.product_of(problem, term) for term in unrolled(polynomial) or ())


@functools.lru_cache(256)
def stages_of(problem: Problem, with_products: bool) -> Stages:
    kinds: dict[bool, list[Term]] = {True: [], False: []}
    for term in unrolled(problem.polynomial) or ():
        kinds[with_products and blocks.product_of(problem, term) is not None].append(term)
    applied, outer = blocks.divide(problem, kinds[True])
    rest = [*channels.divide(problem, kinds[False])]
    writes = dict(_writes(problem, [*applied, *outer, *rest], outer))

    least = max((part.elements for part in rest), default=1)
    holds = problem.group is not None or SHARED in problem.rows[len(problem.polynomial.inputs) :]
    matrix = {"num_warps": WARPS, "num_stages": STAGES}
    every: list[tuple[str, Sequence[Part], Tiling, dict[str, int]]] = [
        ("applied", applied, Tiling(blocks.ELEMENTS, blocks.ELEMENTS, 1), matrix),
        ("outer", outer, Tiling(128, 2**13, OUTER_PROGRAMS), matrix),
        ("channels", rest, Tiling(least, least * (2**10 if holds else 8), PROGRAMS), {"num_warps": 1} | ({"maxnreg": CAP} if CAP else {})),
    ]
    stages = (_stage(problem, writes, *stage) for stage in every if stage[1])
    return Stages(problem, tuple(stages), writes)


def _writes(problem: Problem, parts: list[Part], outer: Sequence[Part]) -> Iterator[tuple[int, Write]]:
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


def _stage(
    problem: Problem, writes: Writes, kind: str, parts: Sequence[Part], tiling: Tiling,
    options: dict[str, int],
) -> Stage:
    alike: dict[tuple[tuple[str, ...], int], list[tuple[Part, list[int]]]] = {}
    for part in sorted(parts, key=lambda part: -len(part.terms)):
        lines, offsets = part.body(writes)
        alike.setdefault((tuple(lines), part.tasks), []).append((part, offsets))
    jit = "@gluon.jit" if problem.gluon and kind == "channels" else "@triton.jit"
    operands = sorted({slot.operand for part in parts for term in part.terms for slot in term.slots})
    indices = sorted({row for row in problem.rows if isinstance(row, int)})
    tensors = [*(f"x{n}" for n in operands), "order", *(f"index{n}" for n in indices)]
    rows = [f"rows{n}" for n in indices]
    shared = ", ".join([*tensors, *rows, "tile", "group", "start", "stop", "is_alone"])

    ranges = list[tuple[int, int]]()
    functions, calls, spans = list[str](), list[str](), list[tuple[int, int, bool]]()
    for number, ((lines, tasks), members) in enumerate(alike.items()):
        first, offsets = sum(spans[-1][:2]) if spans else 0, zip(*(x for _, x in members), strict=True)
        spans += [(first + n * tasks, tasks, not x.contested) for n, (x, _) in enumerate(members)]
        ranges.append((first, tasks * len(members)))
        body = [*itertools.chain(*(_chosen(f"at{n}", x) for n, x in enumerate(offsets))), *lines]
        functions += [jit, f"def part{number}(nth, task, {shared}):", *indented(body), ""]
        calls += [f"if (task >= {first}) & (task < {sum(spans[-1][:2])}):"]
        calls += [f"    part{number}((task - {first}) // {tasks}, (task - {first}) % {tasks}, {shared})"]

    by = "None, 0" if problem.group is None else f"index{problem.group}, rows{problem.group}"
    if problem.deterministic:
        calls = ["for turn in range(turns):", *indented(["task = (own + turn).to(tl.int32)", *calls])]
    main = [
        *_program(ranges, in_turn=problem.deterministic),
        f"group, start, stop, is_alone = tile_of(tile, size, count, order, starts, {by})",
        "if start < stop:",
        *indented(calls),
    ]
    name, parameters = f"polynomial_{kind}", ", ".join([*tensors, "starts", *rows, *_SIZES])
    functions += [f"{jit}(do_not_specialize={[*rows, *_SIZES]})", f"def {name}({parameters}):"]
    kernel = kernel_from_source("\n".join([*functions, *indented(main), ""]), name, **_HELPERS)
    return Stage(kernel, tuple(operands), tiling, options, tuple(spans))


def _program(ranges: list[tuple[int, int]], *, in_turn: bool) -> Iterator[str]:
    """Lines that find a program's tile and task. `ranges` has the tasks of each function.

    Programs that start together run one function. Once a multiprocessor's warps are spread over
    more than about 50 KB of code, fetching it takes four times as long as running it.
    """
    yield "program = tl.program_id(0)"
    if in_turn:
        yield "tile, own = (program // tasks).to(tl.int64), first + program % tasks"
        return
    yield "tiles = (tl.num_programs(0) // tasks).to(tl.int32)"
    yield f"before, together = 0, {ranges[0][1]}"
    for first, count in ranges[1:]:
        yield f"is_past = program >= {first} * tiles"
        yield f"before = tl.where(is_past, {first}, before)"
        yield f"together = tl.where(is_past, {count}, together)"
    yield "program -= before * tiles"
    yield "tile, task = (program // together).to(tl.int64), before + program % together"


def _chosen(name: str, values: Sequence[int]) -> list[str]:
    """Lines that set the variable to the `nth` of the values."""
    others = ((n, x) for n, x in enumerate(values) if x != values[0])
    return [f"{name} = {values[0]}", *(f"{name} = tl.where(nth == {n}, {x}, {name})" for n, x in others)]

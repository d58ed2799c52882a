"""Joins parts into one kernel, in which each program finds its tile and its task."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from opsreg._triton import gl, gluon
from opsreg.kernels.equivariant import groups
from opsreg.kernels.equivariant.problem import Part, Problem, Writes, indented
from opsreg.kernels.equivariant.terms import slots_of
from opsreg.kernels.products import multiply_now
from opsreg.launching import kernel_from_source

_SCOPE = {name: getattr(groups, name) for name in ("element_at", "row_at", "tile_of")}
_SCOPE |= {"gl": gl, "gluon": gluon, "multiply_now": multiply_now}
_SIZES = "count", "size", "first", "tasks", "turns"


class Span(NamedTuple):
    """One part's tasks."""

    first: int
    tasks: int
    is_parallel: bool
    """Whether no two of them add to one place."""


class Generated(NamedTuple):
    kernel: Any
    operands: tuple[int, ...]
    """Those that it takes. It takes every index."""
    spans: tuple[Span, ...]

    @property
    def tasks(self) -> int:
        return sum(span.tasks for span in self.spans)


def generate(
    name: str, jit: str, problem: Problem, writes: Writes, parts: Sequence[Part]
) -> Generated:
    """Parts that differ only in their offsets share a function."""
    alike: dict[tuple[tuple[str, ...], int], list[tuple[Part, list[int]]]] = {}
    for part in sorted(parts, key=lambda part: -len(part.terms)):
        written, offsets = part.body(writes)
        alike.setdefault((tuple(written), part.tasks), []).append((part, offsets))
    operands = sorted({slot.operand for part in parts for slot in slots_of(part.terms)})
    indices = sorted({row for row in problem.rows if isinstance(row, int)})
    tensors = [*(f"x{n}" for n in operands), "order", *(f"index{n}" for n in indices)]
    rows = [f"rows{n}" for n in indices]
    passed = ", ".join([*tensors, *rows, "tile", "group", "start", "stop", "is_alone"])

    lines, calls, spans, ends = list[str](), list[str](), list[Span](), [0]
    for number, ((body, tasks), members) in enumerate(alike.items()):
        first, columns = ends[-1], zip(*(offsets for _, offsets in members), strict=True)
        ends.append(first + tasks * len(members))
        spans += (
            Span(first + n * tasks, tasks, not x.contested) for n, (x, _) in enumerate(members)
        )
        chosen = (line for n, values in enumerate(columns) for line in _chosen(f"at{n}", values))
        lines += [jit, f"def part{number}(nth, task, {passed}):", *indented([*chosen, *body]), ""]
        own = f"(task - {first}) // {tasks}, (task - {first}) % {tasks}"
        calls += [f"if (task >= {first}) & (task < {ends[-1]}):"]
        calls += indented([f"part{number}({own}, {passed})"])

    by = "None, 0" if problem.group is None else f"index{problem.group}, rows{problem.group}"
    if problem.deterministic:
        turn = ["task = (own + turn).to(tl.int32)", *calls]
        calls = ["for turn in range(turns):", *indented(turn)]
    main = [
        *_program(ends, in_turn=problem.deterministic),
        f"group, start, stop, is_alone = tile_of(tile, size, count, order, starts, {by})",
        "if start < stop:",
        *indented(calls),
    ]
    parameters = ", ".join([*tensors, "starts", *rows, *_SIZES])
    varying = [*(f"index{n}" for n in indices), *rows, *_SIZES]
    lines += [f"{jit}(do_not_specialize={varying})", f"def {name}({parameters}):"]
    kernel = kernel_from_source("\n".join([*lines, *indented(main), ""]), name, **_SCOPE)
    return Generated(kernel, tuple(operands), tuple(spans))


def _program(ends: list[int], *, in_turn: bool) -> Iterator[str]:
    """Lines that find a program's tile and task. `ends` divide the tasks by function.

    Programs that start together run one function. Once a multiprocessor's warps are spread over
    more than about 50 KB of code, fetching it takes four times as long as running it.
    """
    yield "program = tl.program_id(0)"
    if in_turn:
        yield "tile, own = (program // tasks).to(tl.int64), first + program % tasks"
        return
    yield "tiles = (tl.num_programs(0) // tasks).to(tl.int32)"
    yield f"before, together = 0, {ends[1]}"
    for first, end in itertools.pairwise(ends[1:]):
        yield f"is_past = program >= {first} * tiles"
        yield f"before = tl.where(is_past, {first}, before)"
        yield f"together = tl.where(is_past, {end - first}, together)"
    yield "program -= before * tiles"
    yield "tile, task = (program // together).to(tl.int64), before + program % together"


def _chosen(name: str, values: Sequence[int]) -> list[str]:
    """Lines that set the variable to the `nth` of the values."""
    others = ((n, x) for n, x in enumerate(values) if x != values[0])
    choices = (f"{name} = tl.where(nth == {n}, {x}, {name})" for n, x in others)
    return [f"{name} = {values[0]}", *choices]

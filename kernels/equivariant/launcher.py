"""Sorts the elements if that pays, and launches a polynomial's stages."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsreg import _torch, targets
from opsreg.kernels.equivariant import groups
from opsreg.kernels.equivariant.groups import Index
from opsreg.kernels.equivariant.problem import Problem, Write
from opsreg.kernels.equivariant.stages import Stage, group_of, stages_of
from opsreg.kernels.launch import ceil_div, multiprocessors, uses_tf32
from opsreg.kernels.products import BF16X6
from opsreg.launching import launch
from opsreg.polynomials import OWN, SHARED, Polynomial, Row


class _Batch(NamedTuple):
    count: Any
    indices: list[Index]
    order: Any
    starts: Any


def evaluate(
    polynomial: Polynomial,
    rows: tuple[Row, ...],
    inputs: Sequence[Tensor],
    indices: Sequence[Tensor],
    count: Any,
    heights: Sequence[Any],
    *,
    with_products: bool,
) -> list[Tensor]:
    """`count` is that of the elements, and `heights` are those of the outputs."""
    dtype = inputs[0].dtype
    working = dtype if dtype == torch.float64 else torch.float32
    tensors = [
        x.to(working).contiguous() if n in polynomial.read else x for n, x in enumerate(inputs)
    ]
    like, group = inputs[0].new_empty(0, dtype=working), group_of(polynomial, rows)
    target = targets.of(like.device)
    arch, passes = 0 if target.simulated else target.arch, 1 if uses_tf32(like) else BF16X6
    traits = like.itemsize, _torch.deterministic(), passes if arch else 0, arch
    problem = Problem(polynomial, rows, group, *traits)
    stages, writes = stages_of(problem, with_products)

    every = [*(x.shape[0] for x in inputs), *heights]
    batch, faults = _arranged(problem, indices, every, count)
    for operand, write in writes.items():
        allocate = like.new_zeros if write is Write.ADD else like.new_empty
        tensors.append(allocate(every[operand], polynomial.sizes[operand]))
    for stage in stages:
        least, most, programs = stage.tiling
        share = batch.count * stage.code.tasks // (least * programs * multiprocessors(like.device))
        size = (
            least
            if least == most
            else least * torch.sym_min(torch.sym_max(share, 1), most // least)
        )
        for operand in stage.code.operands:
            if writes.get(operand) is Write.STORE_IF_ALONE:
                groups.clear_unowned(tensors[operand], batch.starts, size)
        run = _run_in_turn if problem.deterministic else _run
        run(problem, stage, tensors, batch, size)
    outputs = tensors[len(inputs) :]
    if faults is not None:
        groups.spoil(outputs, faults)
    return [x.to(dtype) for x in outputs]


def _arranged(
    problem: Problem, tensors: Sequence[Tensor], heights: list[Any], count: Any
) -> tuple[_Batch, Any]:
    """With the flags of indices out of range."""
    indices = []
    for number, tensor in enumerate(tensors):
        fewest, *others = (n for n, row in zip(heights, problem.rows, strict=True) if row == number)
        for height in others:
            fewest = torch.sym_min(fewest, height)
        indices.append(Index(tensor.contiguous(), fewest))
        count = count * torch.sym_min(fewest, 1)  # With no rows, there is none to clamp to.
    if not indices:
        return _Batch(count, indices, None, None), None
    faults, sizes = groups.counted(indices, problem.group)
    if problem.group is None:
        return _Batch(count, indices, None, None), faults
    order = groups.arranged(indices[problem.group], sizes, count, stable=problem.deterministic)
    return _Batch(count, indices, *order), faults


def _tiles(batch: _Batch, size: Any) -> Any:
    return ceil_div(batch.count, size) + (0 if batch.order is None else batch.starts.shape[0] - 1)


def _run(
    problem: Problem,
    stage: Stage,
    tensors: list[Tensor],
    batch: _Batch,
    size: Any,
    span: tuple[int, int, int] | None = None,
) -> None:
    """`span` has the first task, how many programs a tile gets, and how many tasks each takes."""
    first, tasks, turns = span or (0, stage.code.tasks, 1)
    launch(
        stage.code.kernel,
        (_tiles(batch, size) * tasks,),
        *(tensors[n] for n in stage.code.operands),
        batch.order,
        *(index.tensor for index in batch.indices),
        batch.starts,
        *(index.rows for index in batch.indices),
        batch.count,
        size,
        first,
        tasks,
        turns,
        writes=[f"x{n}" for n in stage.code.operands if n >= len(problem.polynomial.inputs)],
        **stage.options,
    )


def _run_in_turn(
    problem: Problem, stage: Stage, tensors: list[Tensor], batch: _Batch, size: Any
) -> None:
    """One part at a time. What others would add to as well gets rows apart, which torch sums."""
    apart, rows = list(tensors), problem.rows
    summed = [
        n for n in stage.code.operands if n >= len(problem.polynomial.inputs) and rows[n] != OWN
    ]
    for n in summed:
        height = _tiles(batch, size) if rows[n] in (SHARED, problem.group) else batch.count
        apart[n] = tensors[n].new_zeros(height, tensors[n].shape[1])
    for first, tasks, is_parallel in stage.code.spans:
        _run(
            problem,
            stage,
            apart,
            batch,
            size,
            (first, tasks, 1) if is_parallel else (first, 1, tasks),
        )
    for n in summed:
        if isinstance(row := rows[n], str):
            tensors[n] += apart[n].sum(0, keepdim=True)
            continue
        owners = groups.rows_of(batch.indices[row], batch.count).long()
        if row == problem.group:
            firsts = torch.arange(batch.starts.shape[0] - 1, device=owners.device)
            later = torch.arange(ceil_div(batch.count, size), device=owners.device) * size
            owners = torch.cat([firsts, owners[batch.order[later]]])
        tensors[n].index_add_(0, owners, apart[n])

"""Launches the Gluon kernels, or the Triton ones on the batches where those are the faster."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opsreg import _torch
from opsreg.kernels.hopper.attention import TILE
from opsreg.kernels.hopper.products import ROWS
from opsreg.kernels.hstu.attention import launchers as portable
from opsreg.kernels.hstu.attention.arguments import (
    Output,
    Projection,
    gradient_outputs,
    output,
)
from opsreg.kernels.hstu.attention.hopper.pipeline import (
    Work,
    hopper_backward_kernel,
    hopper_forward_kernel,
)
from opsreg.kernels.hstu.attention.mask import group_size
from opsreg.kernels.hstu.attention.problem import Problem
from opsreg.kernels.hstu.attention.schedule import schedule_tiles
from opsreg.kernels.jagged.rows import Rows
from opsreg.kernels.launch import describable, hint, multiprocessors, varying
from opsreg.launching import group, launch
from opsreg.launching.ahead import either

_SHORT_BOUND, _FEW_QUERIES, _FEW_ELEMENTS = 512, 2**15, 128 * 128


def attend(p: Problem, *, always: bool) -> Tensor:
    return _faster(_attend, portable.attend, always, p)


def gradients(
    p: Problem, grad: Tensor, needs_grad: tuple[str, ...], into: Projection | None = None, *,
    always: bool,
) -> dict[str, Any]:
    """The Gluon kernel makes dq, dk and dv together, and takes no scale."""
    if p.scale is not None or (into is None and len(needs_grad) < 3):
        return portable.gradients(p, grad, needs_grad, into)
    return _faster(_gradients, portable.gradients, always, p, grad, needs_grad, into)


def _faster(
    gluon: Callable[..., Any], triton: Callable[..., Any], always: bool, p: Problem, *args: Any
) -> Any:
    return (gluon if always else either(_is_short(p), triton, gluon, p, *args))(p, *args)


def _is_short(p: Problem) -> bool:
    """Whether Hopper's tiles would be mostly empty, or too few to repay their descriptors.

    An exported program's example says little of its requests, so there only the bound counts.
    """
    if _torch.exporting():
        return hint(p.max_len) <= _SHORT_BOUND
    rows, batch, (heads, width) = hint(p.k.shape[0]), hint(p.offsets.shape[0]) - 1, p.k.shape[1:]
    return rows * int(heads) < _FEW_QUERIES or rows * int(width) < _FEW_ELEMENTS * batch


def _attend(p: Problem) -> Tensor:
    out = p.v.new_empty(p.v.shape)
    _launch(hopper_forward_kernel, p, (p.q, p.k, p.v), out=output(out))
    return out


def _gradients(
    p: Problem, grad: Tensor, needs_grad: tuple[str, ...], into: Projection | None
) -> dict[str, Any]:
    grads, grad_q, grad_k, grad_v = gradient_outputs(p, needs_grad, into)
    if into is not None:
        grad_k = grad_k._replace(start=None, before_silu=None)
    given = p.q, p.k, p.v, grad
    _launch(hopper_backward_kernel, p, given, grad_q=grad_q, grad_k=grad_k, grad_v=grad_v)
    return grads


def _launch(kernel: Any, p: Problem, given: tuple[Tensor, ...], **outputs: Output) -> None:
    (heads, width), is_backward = map(int, p.q.shape[1:]), kernel is hopper_backward_kernel
    step = ROWS.value if is_backward else TILE
    schedule = schedule_tiles(p, TILE, step, of_keys=is_backward, by_turns=is_backward)
    items = schedule.shape[0] * (1 + is_backward) * heads
    work = group(
        Work, schedule, items, p.window, p.full_tail, varying(p.alpha), p.divisor, p.scale,
        p.scale_stride, is_backward, heads, width, step, group_size(p),
        WINDOWED=not _torch.is_known(p.window == 0),
    )
    launch(
        kernel, (torch.sym_min(items, multiprocessors(p.q.device)),), work,
        *(Rows(x, *x.stride()[:2]) for x in map(describable, given)), *outputs.values(),
        writes=["work.schedule", *(f"{name}.start" for name in outputs)],
    )

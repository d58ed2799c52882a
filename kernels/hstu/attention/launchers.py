"""Launches the Triton kernels."""

import functools
from typing import Any

import torch
from torch import Tensor

from opsreg import targets
from opsreg.kernels import pieces
from opsreg.kernels.hstu.attention import tiles
from opsreg.kernels.hstu.attention.arguments import (
    Bias,
    Form,
    Output,
    Projection,
    SmallGradients,
    gradient_outputs,
    output,
)
from opsreg.kernels.hstu.attention.bias import COPIES, bucket_edges
from opsreg.kernels.hstu.attention.mask import group_size
from opsreg.kernels.hstu.attention.problem import Problem
from opsreg.kernels.hstu.attention.schedule import schedule_tiles
from opsreg.kernels.jagged.rows import Rows
from opsreg.kernels.launch import (
    hint,
    packed,
    precision,
    unit_stride,
    uses_fast_tanh,
    varying,
)
from opsreg.kernels.paged.pages import cache_of, table_of
from opsreg.kernels.splitting import UNSPLIT, Splits, join, split_keys
from opsreg.kernels.tables import Tunable
from opsreg.launching import group, launch

_LONG_WALK, _MANY_QUERIES = 2048, 2**17
_KEYS_WRITE, _QUERIES_WRITE = ("grad_k.start", "grad_v.start"), ("out.start", "small", "splits")
"""Torch's analysis would add the bias's tables, since a time bucket becomes an address."""


def forward(**arguments: Any) -> Tensor:
    return attend(Problem(**arguments))


def backward(grad: Tensor, needs_grad: tuple[str, ...], **arguments: Any) -> dict[str, Any]:
    return gradients(Problem(**arguments), grad, needs_grad)


def attend(p: Problem) -> Tensor:
    shared, out = _Shared(p, None), p.q.new_empty(p.q.shape[0], *p.v.shape[1:])
    if p.query_offsets is None:
        shared.over_queries(tiles.FORWARD, output(out))
        return out
    batch = torch.sym_max(p.offsets.shape[0] - 1, 1)
    keys = p.k.shape[0] // batch + (0 if p.paged is None else p.paged.capacity)
    busy = torch.sym_max(p.q.shape[0] // 64, batch) * shared.heads
    splits = split_keys(out, busy, keys, programs_per_sm=3, softmax=False, most=32)
    tunable = tiles.FORWARD if p.paged is None else tiles.PAGED
    shared.over_queries(tunable, output(out), splits=splits)
    return join(splits, out)


def gradients(
    p: Problem, grad: Tensor, needs_grad: tuple[str, ...], into: Projection | None = None
) -> dict[str, Any]:
    shared = _Shared(p, grad)
    grads, grad_q, grad_k, grad_v = gradient_outputs(p, needs_grad, into)
    if grad_k is not None:
        shared.over_keys(grad_k, grad_v)
    if grad_q is None:
        return grads

    if "scale" in needs_grad:
        programs = shared.heads // shared.together(tiles.GRAD_Q)
        grads["scale"] = p.q.new_empty(p.q.shape[0], programs, dtype=torch.float32)
    for table, copies in ("position_bias", ()), ("time_bias", (COPIES,)):
        if table in needs_grad:
            grads[table] = p.q.new_zeros(*copies, getattr(p, table).shape[0], dtype=torch.float32)
    small = tuple(grads.get(name) for name in ("scale", "position_bias", "time_bias"))
    shared.over_queries(tiles.GRAD_Q, grad_q, small)
    if "scale" in needs_grad and p.scale is not None:
        grads["scale"] = grads["scale"].sum(1 if p.scale.ndim else (0, 1))
    if "time_bias" in needs_grad:
        grads["time_bias"] = grads["time_bias"].sum(0)
    return grads


def _rows(x: Tensor) -> Rows:
    return Rows(x := unit_stride(x), *x.stride()[:2])


def _is_long(p: Problem, heads: int) -> bool:
    """Whether programs walk far, and there are enough of them, for large tiles to pay."""
    rows, batch = hint(p.k.shape[0]), max(hint(p.offsets.shape[0]) - 1, 1)
    # Weighted by work, the typical length lies between the mean and the bound.
    typical_squared = rows // batch * min(hint(p.max_len), rows)
    far = typical_squared >= _LONG_WALK**2 and not 0 < hint(p.window) < _LONG_WALK
    return far and hint(p.q.shape[0]) * heads >= _MANY_QUERIES


class _Shared:
    """The arguments that both kernels take before their outputs."""

    def __init__(self, p: Problem, grad: Tensor | None) -> None:
        heads, a, v = int(p.q.shape[1]), int(p.q.shape[2]), int(p.v.shape[2])
        self.problem, self.heads = p, heads
        self.target = targets.of(p.q.device)
        self.key: dict[str, Any] = {
            "precision": precision(p.q),
            "width": next(w for w in tiles.WIDTHS if w >= max(a, v)),
            "bias": p.position_bias is not None or p.time_bias is not None,
            "long": _is_long(p, heads),
        }
        self.form = functools.partial(
            group, Form, HEADS=heads, A=a, V=v, GROUP=group_size(p), FAST=uses_fast_tanh(p.q),
            TF32=self.key["precision"] == "tf32", SPLIT=pieces.may_split(self.target),
        )
        bias = group(
            Bias, packed(p.position_bias), packed(p.time_bias),
            None if p.time_bias is None else bucket_edges(p.time_bias),
            packed(p.q_times), packed(p.timestamps), p.paged and packed(p.paged.times),
            POSITIONS=0 if p.position_bias is None else int(p.position_bias.shape[0]),
            BUCKETS=0 if p.time_bias is None else int(p.time_bias.shape[0]),
        )
        self.arguments = (
            *map(_rows, (p.q, p.k, p.v)), None if grad is None else _rows(grad), bias,
            p.scale, p.scale_stride, varying(p.alpha), p.divisor, p.window, p.full_tail,
        )

    def together(self, tunable: Tunable) -> int:
        """Delta attention has too few programs as it is."""
        is_shared = self.key["bias"] and self.key["precision"] == "16-bit"
        if not is_shared or self.problem.query_offsets is not None:
            return 1
        return tiles.heads_together(tunable, self.heads, self.key["width"])

    def over_queries(
        self, tunable: Tunable, out: Output, small: tuple[Tensor | None, ...] = (None,) * 3,
        splits: Splits = UNSPLIT,
    ) -> None:
        pages: tuple[Any, ...] = (None,) * 3
        if (paged := self.problem.paged) is not None:
            pages = cache_of(paged.keys), cache_of(paged.values), table_of(paged.table, paged.keys)
        self._launch(tunable, splits.programs, out, SmallGradients(*small), splits, *pages)

    def over_keys(self, grad_k: Output, grad_v: Output) -> None:
        self._launch(tiles.GRAD_KV, 1, grad_k, grad_v)

    def _launch(self, tunable: Tunable, copies: int, *own: Any) -> None:
        c, of_keys = tunable.choose(self.target, **self.key), tunable is tiles.GRAD_KV
        other = tunable.look_up(self.target, **self.key | {"long": not self.key["long"]})
        sides = (c["BLOCK_N"], c["BLOCK_M"]) if of_keys else (c["BLOCK_M"], c["BLOCK_N"])
        schedule = schedule_tiles(self.problem, *sides, of_keys=of_keys)
        together = self.together(tunable)
        launch(
            tunable.kernel, (schedule.shape[0] * (self.heads // together * copies),),
            schedule, self.form(TOGETHER=together), *self.arguments, *own, **c, ahead=[other],
            writes=_KEYS_WRITE if of_keys else _QUERIES_WRITE,
        )

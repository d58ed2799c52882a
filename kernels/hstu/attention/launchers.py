"""Launches the attention kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsreg import targets
from opsreg.kernels import pieces
from opsreg.kernels.hstu.attention import tiles
from opsreg.kernels.hstu.attention.bias import bucket_edges
from opsreg.kernels.hstu.attention.mask import group_size
from opsreg.kernels.hstu.attention.plan import plan_tiles
from opsreg.kernels.hstu.attention.problem import Problem
from opsreg.kernels.launch import (
    hint,
    packed,
    power_of_two,
    precision,
    unit_stride,
    uses_fast_tanh,
    varying,
)
from opsreg.kernels.paged.pages import paged_arguments
from opsreg.kernels.tables import Config, Tunable
from opsreg.launching import launch

_PROGRAMS_TO_FILL_A_CARD = 512
_FEWEST_KEYS_PER_SPLIT = 256
_MOST_SPLITS = 32
_LONG_WALK = 2048


class Projection(NamedTuple):
    """One buffer [T, u + v + q + k columns] that takes dq, dk and dv."""

    grad: Tensor
    before_silu: Tensor | None
    """If q, k and v went through SiLU, its input, in the same layout."""


def forward(**arguments: Any) -> Tensor:
    return attend(Problem(**arguments))


def backward(grad: Tensor, needs_grad: tuple[str, ...], **arguments: Any) -> dict[str, Any]:
    return gradients(Problem(**arguments), grad, needs_grad)


def attend(p: Problem) -> Tensor:
    shared, shape = _Shared(p, None), (p.q.shape[0], *p.v.shape[1:])
    out = p.q.new_empty(shape)
    if p.query_offsets is None:
        shared.over_queries(tiles.FORWARD, out, row=shared.hv)
        return out
    splits = _splits(p)
    parts = p.q.new_empty((splits, *shape) if splits > 1 else (1,), dtype=torch.float32)
    tunable = tiles.FORWARD if p.paged is None else tiles.PAGED
    shared.over_queries(tunable, out, row=shared.hv, parts=parts, splits=splits)
    return parts.sum(0).to(out.dtype) if splits > 1 else out


def gradients(
    p: Problem, grad: Tensor, needs_grad: tuple[str, ...], into: Projection | None = None
) -> dict[str, Any]:
    shared = _Shared(p, grad)
    ha, hv = shared.ha, shared.hv
    grads: dict[str, Any] = {}
    if into is not None:
        row = 2 * (hv + ha)
        shared.over_keys(
            into.grad, None, into.before_silu, DK_ROW=row, DV_ROW=row, DK_AT=row - ha, DV_AT=hv
        )
    elif "k" in needs_grad or "v" in needs_grad:
        grads["k"], grads["v"] = p.k.new_empty(p.k.shape), p.v.new_empty(p.v.shape)
        shared.over_keys(grads["k"], grads["v"], None, DK_ROW=ha, DV_ROW=hv, DK_AT=0, DV_AT=0)
    if into is None and set(needs_grad) <= {"k", "v"}:
        return grads

    if "scale" in needs_grad:
        grads["scale"] = p.q.new_empty(p.q.shape[:2], dtype=torch.float32)
    for table in ("position_bias", "time_bias"):
        if table in needs_grad:
            grads[table] = p.q.new_zeros(getattr(p, table).shape, dtype=torch.float32)
    small = tuple(grads.get(name) for name in ("scale", "position_bias", "time_bias"))
    if into is not None:
        shared.over_queries(
            tiles.GRAD_Q, into.grad, row=row, at=2 * hv, before_silu=into.before_silu, small=small
        )
    else:
        grads["q"] = p.q.new_empty(p.q.shape)
        shared.over_queries(tiles.GRAD_Q, grads["q"], small=small, row=ha)
    if "scale" in needs_grad and p.scale is not None:
        grads["scale"] = grads["scale"].sum(1 if p.scale.ndim else (0, 1))
    return grads


def _splits(p: Problem) -> int:
    """Among how many programs a query tile's keys are shared. Any number is right at any size."""
    batch, heads = max(hint(p.offsets.shape[0]) - 1, 1), int(p.q.shape[1])
    programs = max(hint(p.q.shape[0]) // 64, batch) * max(heads, 1)
    keys = hint(p.k.shape[0]) // batch + (0 if p.paged is None else hint(p.paged.capacity))
    wanted = min(_PROGRAMS_TO_FILL_A_CARD // programs, keys // _FEWEST_KEYS_PER_SPLIT)
    # A dynamic graph keeps its example's number, and pays for the parts at any later batch size.
    most = _MOST_SPLITS if isinstance(p.q.shape[0], int) else 4
    return max(min(wanted, most), 1)


def _is_long(p: Problem, heads: int) -> bool:
    """Whether programs walk far, and there are enough of them, for large tiles to pay."""
    rows, batch = hint(p.k.shape[0]), max(hint(p.offsets.shape[0]) - 1, 1)
    # Weighted by work, the typical length lies between the mean and the bound.
    typical_squared = rows // batch * min(hint(p.max_len), rows)
    far = typical_squared >= _LONG_WALK**2 and not 0 < hint(p.window) < _LONG_WALK
    return far and hint(p.q.shape[0]) * heads >= 256 * _PROGRAMS_TO_FILL_A_CARD


class _Shared:
    """The arguments that both kernels take before and after their outputs."""

    def __init__(self, p: Problem, grad: Tensor | None) -> None:
        q, k, v = unit_stride(p.q), unit_stride(p.k), unit_stride(p.v)
        grad = None if grad is None else unit_stride(grad)
        heads, a, width = int(q.shape[1]), int(q.shape[2]), int(v.shape[2])
        edges = None if p.time_bias is None else bucket_edges(p.time_bias)
        self.problem, self.ha, self.hv = p, heads * a, heads * width
        self.target = targets.of(q.device)
        self.key: dict[str, Any] = {
            "precision": precision(q),
            "width": next(w for w in tiles.WIDTHS if w >= max(a, width)),
            "bias": p.position_bias is not None or p.time_bias is not None,
            "long": _is_long(p, heads),
        }
        self.inputs = (
            q, k, v, p.scale, packed(p.position_bias), packed(p.time_bias), edges,
            packed(p.q_times), packed(p.timestamps), grad,
        )
        self.scalars = (
            *q.stride()[:2], *k.stride()[:2], *v.stride()[:2],
            *((0, 0) if grad is None else grad.stride()[:2]),
            p.scale.stride(0) if p.scale is not None and p.scale.ndim else 0,
            varying(p.alpha), p.divisor, p.window, p.full_tail,
        )
        self.constants = {
            "HEADS": heads,
            "A": a,
            "V": width,
            "GROUP": group_size(p),
            "POSITIONS": 0 if p.position_bias is None else int(p.position_bias.shape[0]),
            "BUCKETS": 0 if p.time_bias is None else int(p.time_bias.shape[0]),
            "FAST": uses_fast_tanh(q),
            "TF32": self.key["precision"] == "tf32",
            "SPLIT": pieces.may_split(self.target),
        }

    def over_queries(
        self, tunable: Tunable, out: Tensor, *, row: int, at: int = 0,
        before_silu: Tensor | None = None, small: tuple[Tensor | None, ...] = (None,) * 3,
        parts: Tensor | None = None, splits: int | None = None,
    ) -> None:
        self._launch(
            tunable, (out, parts, before_silu, *small), splits or 1,
            splits=splits, q_rows=self.problem.q.shape[0], **paged_arguments(self.problem.paged),
            OUT_ROW=row, OUT_AT=at, BLOCK_BUCKETS=power_of_two(self.constants["BUCKETS"]),
        )

    def over_keys(self, *outputs: Tensor | None, **layout: int) -> None:
        self._launch(tiles.GRAD_KV, outputs, 1, **layout)

    def _launch(self, tunable: Tunable, outputs: Any, copies: int, /, **more: Any) -> None:
        c, of_keys = tunable.choose(self.target, **self.key), tunable is tiles.GRAD_KV
        plan = plan_tiles(self.problem, c["held"], c["step"], of_keys=of_keys)
        grid = (plan.shape[0] * (self.constants["HEADS"] * copies),)
        args, constants = (plan, *self.inputs, *outputs, *self.scalars), self.constants | more
        other = tunable.look_up(self.target, **self.key | {"long": not self.key["long"]})
        ahead = [_settings(other, of_keys)]
        launch(tunable.kernel, grid, *args, **constants, **_settings(c, of_keys), ahead=ahead)


def _settings(c: Config, of_keys: bool) -> dict[str, int]:
    queries, keys = (c["step"], c["held"]) if of_keys else (c["held"], c["step"])
    tile = {"BLOCK_M": queries, "BLOCK_N": keys, "PEEL": c["peel"]}
    tile |= {} if of_keys else {"STAGES": c["stages"]}
    return tile | {"num_warps": c["warps"], "num_stages": c["stages"]}

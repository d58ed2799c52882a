"""Launches the attention kernels."""

from typing import Any

import torch
from torch import Tensor

from opsreg import targets
from opsreg.kernels.hstu.attention import tiles
from opsreg.kernels.hstu.attention.bias import bucket_edges
from opsreg.kernels.hstu.attention.kernels import attention_key_kernel, attention_query_kernel
from opsreg.kernels.hstu.attention.plan import LONGEST, plan_tiles
from opsreg.kernels.hstu.attention.problem import Problem
from opsreg.kernels.launch import (
    launch,
    packed,
    power_of_two,
    unit_stride,
    uses_fast_tanh,
    uses_tf32,
)


def forward(**arguments: Any) -> Tensor:
    p = Problem(**arguments)
    shared = _Shared(p, None)
    out = p.q.new_empty(p.q.shape[0], *p.v.shape[1:])
    shared.over_queries(shared.tiles.forward, out, None, None, None)
    return out


def backward(grad: Tensor, needs_grad: tuple[str, ...], **arguments: Any) -> dict[str, Any]:
    p = Problem(**arguments)
    shared = _Shared(p, grad)
    grads: dict[str, Any] = {}
    if "k" in needs_grad or "v" in needs_grad:
        grads["k"], grads["v"] = p.k.new_empty(p.k.shape), p.v.new_empty(p.v.shape)
        shared.over_keys(shared.tiles.grad_kv, grads["k"], grads["v"])
    if set(needs_grad) <= {"k", "v"}:
        return grads

    grads["q"] = p.q.new_empty(p.q.shape)
    if "scale" in needs_grad:
        grads["scale"] = p.q.new_empty(p.q.shape[:2], dtype=torch.float32)
    for table in ("position_bias", "time_bias"):
        if table in needs_grad:
            grads[table] = p.q.new_zeros(arguments[table].shape, dtype=torch.float32)
    small = (grads.get(name) for name in ("scale", "position_bias", "time_bias"))
    shared.over_queries(shared.tiles.grad_q, grads["q"], *small)
    if "scale" in needs_grad:
        grads["scale"] = grads["scale"].sum(1 if arguments["scale"].ndim else (0, 1))
    return grads


class _Shared:
    """The arguments that both kernels take before and after their outputs."""

    def __init__(self, p: Problem, grad: Tensor | None) -> None:
        q, k, v = unit_stride(p.q), unit_stride(p.k), unit_stride(p.v)
        grad = None if grad is None else unit_stride(grad)
        heads, a, width = int(q.shape[1]), int(q.shape[2]), int(v.shape[2])
        edges = None if p.time_bias is None else bucket_edges(p.time_bias)
        biased = p.position_bias is not None or p.time_bias is not None
        self.problem = p
        self.tiles = tiles.choose(targets.of(q.device), q.element_size(), max(a, width), biased)
        self.inputs = (
            q, k, v, p.scale, packed(p.position_bias), packed(p.time_bias), edges,
            packed(p.q_times), packed(p.timestamps), grad,
        )  # fmt: skip
        self.scalars = (
            *q.stride()[:2], *k.stride()[:2], *v.stride()[:2],
            *((0, 0) if grad is None else grad.stride()[:2]),
            p.scale.stride(0) if p.scale is not None and p.scale.ndim else 0,
            float(p.alpha), p.divisor, p.window, p.full_tail,
        )  # fmt: skip
        self.constants = {
            "HEADS": heads,
            "A": a,
            "V": width,
            "GROUP": min(int(p.target_group or 0), LONGEST),
            "POSITIONS": 0 if p.position_bias is None else int(p.position_bias.shape[0]),
            "BUCKETS": 0 if p.time_bias is None else int(p.time_bias.shape[0]),
            "FAST": uses_fast_tanh(q),
            "TF32": uses_tf32(q),
            "BLOCK_A": power_of_two(a, 16),
            "BLOCK_V": power_of_two(width, 16),
        }

    def over_queries(self, t: tiles.Tiles, *outputs: Tensor | None) -> None:
        plan = plan_tiles(self.problem, t.queries)
        buckets = power_of_two(self.constants["BUCKETS"])
        self._launch(attention_query_kernel, plan, t, outputs, BLOCK_BUCKETS=buckets)

    def over_keys(self, t: tiles.Tiles, *outputs: Tensor) -> None:
        plan = plan_tiles(self.problem, t.keys, of_keys=True)
        self._launch(attention_key_kernel, plan, t, outputs)

    def _launch(
        self, kernel: Any, plan: Tensor, t: tiles.Tiles, outputs: tuple[Any, ...], **more: int
    ) -> None:
        launch(
            kernel, (plan.shape[0] * self.constants["HEADS"],),
            plan, *self.inputs, *outputs, *self.scalars, **self.constants, **more,
            BLOCK_M=t.queries, BLOCK_N=t.keys, num_warps=t.warps, num_stages=t.stages,
        )  # fmt: skip

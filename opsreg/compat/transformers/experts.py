"""A module of experts as `moe_experts`, or where that is not its formula as grouped products."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import activations
from transformers.integrations import moe

from opsreg import ops
from opsreg.errors import ArgumentError

_PLAIN_GATE = moe._default_apply_gate
_FUSED = {nn.SiLU: "silu", activations.SiLUActivation: "silu", activations.GELUTanh: "gelu_tanh"}


def forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    first = "gate_up_proj" if module.has_gate else "up_proj"
    up, down = (getattr(module, name) for name in (first, "down_proj"))
    up, down = (up.mT, down.mT) if module.is_transposed else (up, down)
    has_norm = getattr(module, "has_post_expert_norm", False)
    activation = _FUSED.get(type(getattr(module, "act_fn", None)))
    plain_gate = module.__dict__.get("_apply_gate", type(module)._apply_gate) is _PLAIN_GATE
    if module.has_gate and plain_gate and activation and not (module.has_bias or has_norm):
        out = ops.moe_experts(
            hidden_states, top_k_index, top_k_weights, up, down, activation=activation
        )
        return out.to(hidden_states.dtype)

    copies, rows, offs = ops.moe_permute(hidden_states, top_k_index, up.shape[0])
    row = torch.arange(copies.shape[0], device=offs.device)
    experts = torch.searchsorted(offs, row, right=True).clamp(max=up.shape[0] - 1)

    def linear(name: str, x: Tensor, weight: Tensor) -> Tensor:
        y = ops.grouped_mm(x, weight.mT, offs)
        return y + getattr(module, f"{name}_bias")[experts].to(y.dtype) if module.has_bias else y

    inner = (module._apply_gate if module.has_gate else module.act_fn)(linear(first, copies, up))
    parts = linear("down_proj", inner, down)
    if has_norm:
        parts = module._apply_post_expert_norm(parts, experts)
    return ops.moe_unpermute(parts, rows, top_k_weights).to(hidden_states.dtype)


def forward_in_fp8(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    first = "gate_up_proj" if module.has_gate else "up_proj"
    up, down = (
        [getattr(module, name + part).detach() for part in ("", "_scale_inv")]
        for name in (first, "down_proj")
    )
    came = tuple(module.block_size or ()), module.activation_scheme, up[0].dtype, up[1].dtype
    if came != (needed := ((128, 128), "dynamic", torch.float8_e4m3fn, torch.float32)):
        raise ArgumentError(
            f"these FP8 experts have the block size, scheme, weights and scales {came}, but opsreg "
            f"needs {needed}; use another experts_implementation"
        )
    activation = _FUSED.get(type(module.act_fn))
    is_plain = all(getattr(module, name, None) is None for name in ("swiglu_alpha", "limit"))
    if module.has_gate and is_plain and activation:
        return ops.moe_experts_fp8(
            hidden_states, top_k_index, top_k_weights, *up, *down, activation=activation
        )
    copies, rows, offs = ops.moe_permute(hidden_states, top_k_index, up[0].shape[0])

    def linear(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
        return ops.grouped_mm_fp8(
            *ops.quantize_fp8(x), weight.mT, scales.mT, offs, out_dtype=x.dtype
        )

    inner = (module._apply_gate if module.has_gate else module.act_fn)(linear(copies, *up))
    return ops.moe_unpermute(linear(inner, *down), rows, top_k_weights)

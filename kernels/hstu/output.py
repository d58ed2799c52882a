"""The output stage: our gated norm, then the matrix product onto the residual."""

from typing import Any

import torch
from torch import Tensor

from opsreg.kernels.hstu.norm import Norm
from opsreg.kernels.linear import linear


def _norm(
    attention: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    norm_groups: int | None,
    concat_attention: str | None,
    **same_names: Any,
) -> Norm:
    return Norm(
        attention, norm_weight, norm_bias, groups=norm_groups, concat_x=concat_attention,
        **same_names,
    )


def draw_seed(like: Tensor, dropout: float) -> Tensor | None:
    return torch.randint(2**62, (1,), device=like.device) if dropout > 0 else None


def forward(
    residual: Tensor, weight: Tensor, bias: Tensor | None, dropout: float, **norm: Any
) -> tuple[Tensor, Tensor | None]:
    seed = draw_seed(residual, dropout)
    y = _norm(dropout=dropout, seed=seed, **norm).forward()
    return linear(y, weight, bias, residual), seed


def backward(
    grad: Tensor,
    attention: Tensor,
    u: Tensor,
    weight: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    eps: float,
    norm_groups: int | None,
    activation: str,
    concat_u: bool,
    concat_attention: str | None,
    dropout: float,
    seed: Tensor | None,
    needs_grad: tuple[str, ...],
) -> dict[str, Any]:
    norm = _norm(
        attention, norm_weight, norm_bias, norm_groups, concat_attention,
        u=u, eps=eps, activation=activation, concat_u=concat_u, dropout=dropout, seed=seed,
    )
    y, grads = norm.backward(grad @ weight.T)
    return {
        "attention": grads.x,
        "u": grads.u,
        "residual": grad,
        "weight": y.T @ grad if "weight" in needs_grad else None,
        "bias": grad.sum(0) if "bias" in needs_grad else None,
        "norm_weight": grads.weight,
        "norm_bias": grads.bias,
    }

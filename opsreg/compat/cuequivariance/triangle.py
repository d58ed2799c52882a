"""The triangle multiplicative update and triangle attention."""

from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from opsreg import ops
from opsreg.errors import ArgumentError
from opsreg.ops.expect import Shapes, one_of
from opsreg.ops.pair.multiplication import stacked


class TriMulPrecision(IntEnum):
    NONE = -1
    DEFAULT = 0
    TF32 = 1
    TF32x3 = 2
    IEEE = 3


def _precision(precision: TriMulPrecision | None) -> str | None:
    """By value, so that cuEquivariance's own enumeration serves too."""
    number: Any = getattr(precision, "value", precision)
    one_of("precision", number, (None, -1, 0, 1, 2, 3))
    return {1: "tf32", 2: "tf32x3", 3: "ieee"}.get(number)


def like(x: Tensor, *parameters: Any) -> list[Any]:
    """Float32 parameters in the dtype of a 16-bit input, which cuEquivariance computes in."""
    is_narrow = isinstance(x, Tensor) and x.dtype in (torch.float16, torch.bfloat16)
    if not is_narrow or torch.is_autocast_enabled(x.device.type):
        return list(parameters)
    return [p.to(x.dtype) if getattr(p, "dtype", None) == torch.float32 else p for p in parameters]


def _layers_like(x: Tensor, parameters: dict[str, Any]) -> dict[str, Any]:
    layers = {name: p for name, p in parameters.items() if not name.startswith("norm")}
    return parameters | dict(zip(layers, like(x, *layers.values()), strict=True))


def triangle_multiplicative_update(
    x: Tensor,
    direction: str = "outgoing",
    mask: Tensor | None = None,
    norm_in_weight: Tensor | None = None,
    norm_in_bias: Tensor | None = None,
    p_in_weight: Tensor | None = None,
    p_in_bias: Tensor | None = None,
    g_in_weight: Tensor | None = None,
    g_in_bias: Tensor | None = None,
    norm_out_weight: Tensor | None = None,
    norm_out_bias: Tensor | None = None,
    p_out_weight: Tensor | None = None,
    p_out_bias: Tensor | None = None,
    g_out_weight: Tensor | None = None,
    g_out_bias: Tensor | None = None,
    eps: float = 1e-5,
    precision: TriMulPrecision | None = None,
) -> Tensor:
    """`ops.triangle_multiplication`. The four matrices must be given."""
    layers: dict[str, Any] = {"p_in_weight": p_in_weight, "g_in_weight": g_in_weight}
    layers |= {"p_out_weight": p_out_weight, "g_out_weight": g_out_weight}
    layers |= {"p_in_bias": p_in_bias, "g_in_bias": g_in_bias}
    layers |= {"p_out_bias": p_out_bias, "g_out_bias": g_out_bias}
    return ops.triangle_multiplication(
        x, mask, **_layers_like(x, layers),
        norm_in_weight=norm_in_weight, norm_in_bias=norm_in_bias,
        norm_out_weight=norm_out_weight, norm_out_bias=norm_out_bias,
        direction=direction, eps=eps, precision=_precision(precision),
    )  # fmt: skip


def triangle_multiplicative_update_split(
    x: Tensor,
    direction: str = "outgoing",
    mask: Tensor | None = None,
    *,
    eps: float = 1e-5,
    precision: TriMulPrecision | None = None,
    **parameters: Any,
) -> Tensor:
    """With the parameters of `ops.triangle_multiplication_split`, such as `a_p_weight` [C, Z]."""
    return ops.triangle_multiplication_split(
        x, mask, **_layers_like(x, parameters),
        direction=direction, eps=eps, precision=_precision(precision),
    )  # fmt: skip


def triangle_multiplicative_update_split_parameters(
    x: Tensor, direction: str, mask: Tensor | None, norm_in_weight: Any, norm_in_bias: Any,
    a_p_weight: Tensor, a_p_bias: Any, a_g_weight: Tensor, a_g_bias: Any,
    b_p_weight: Tensor, b_p_bias: Any, b_g_weight: Tensor, b_g_bias: Any,
    norm_out_weight: Any, norm_out_bias: Any,
    p_out_weight: Tensor, p_out_bias: Any, g_out_weight: Tensor, g_out_bias: Any,
    eps: float = 1e-5,
) -> Tensor:  # fmt: skip
    """The same, by position."""
    return triangle_multiplicative_update_split(**locals())


def stack_triangle_parameters(
    a_p_weight: Tensor,
    a_g_weight: Tensor,
    b_p_weight: Tensor,
    b_g_weight: Tensor,
    a_p_bias: Tensor | None = None,
    a_g_bias: Tensor | None = None,
    b_p_bias: Tensor | None = None,
    b_g_bias: Tensor | None = None,
) -> dict[str, Tensor | None]:
    """The `p_in` and `g_in` arguments of `triangle_multiplicative_update`, by name."""
    weights = {"a_p": a_p_weight, "a_g": a_g_weight, "b_p": b_p_weight, "b_g": b_g_weight}
    biases = {"a_p": a_p_bias, "a_g": a_g_bias, "b_p": b_p_bias, "b_g": b_g_bias}
    shapes, split = Shapes(), dict[str, Any]()
    for name, weight in weights.items():
        shapes.expect(f"{name}_weight", weight, "hidden width")
        shapes.expect(f"{name}_bias", biases[name], "hidden")
        split |= {f"{name}_weight": weight, f"{name}_bias": biases[name]}
    return stacked(split)


def _five_axes(name: str, x: Tensor, layout: str) -> Tensor:
    """With unit axes put in front, and then without those that `layout` has as 1."""
    if not isinstance(x, Tensor):
        raise ArgumentError(f"{name} is of type {type(x).__name__}, but must be Tensor")
    full, units = x[(None,) * (5 - x.ndim)], [n for n, axis in enumerate(layout) if axis == "1"]
    if full.ndim > 5 or any(full.shape[axis] != 1 for axis in units):
        raise ArgumentError(f"{name} has shape {list(x.shape)}, but must be [{', '.join(layout)}]")
    return full[tuple(0 if axis == "1" else slice(None) for axis in layout)]


def triangle_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    return_aux: bool = False,
    *,
    kv_lengths: Tensor | None = None,
) -> Any:
    """`ops.triangle_attention`, or with `return_aux` `ops.triangle_attention_aux`.

    `bias` is [B, 1, H, Q, K], `mask` [B, N, 1, 1, K] and `kv_lengths` [B, N, 1, 1, 1]. A batch of 1
    may be left out, and the results have it even so. A row of length 0 has statistics of 0.
    """
    given = (
        _five_axes("q", q, "BNHQA"),
        _five_axes("k", k, "BNHKA"),
        _five_axes("v", v, "BNHKA"),
        _five_axes("bias", bias, "B1HQK"),
        None if mask is None else _five_axes("mask", mask, "BN11K"),
        None if kv_lengths is None else _five_axes("kv_lengths", kv_lengths, "BN111"),
    )
    if not return_aux:
        return ops.triangle_attention(*given, scale=scale)
    out, lse, greatest = ops.triangle_attention_aux(*given, scale=scale)
    return out, *(x.masked_fill(greatest.isneginf(), 0) for x in (lse, greatest))


def mask_to_kv_lengths(mask: Tensor) -> Tensor:
    """Each row's count of valid keys, as int32 [B, N, 1, 1, 1]. It waits for the device."""
    valid = _five_axes("mask", mask, "BN11K") != 0
    if (holes := valid[..., 1:] & ~valid[..., :-1]).any():
        batch, row, key = holes.nonzero()[0].tolist()
        raise ArgumentError(
            f"mask must be right-padded, but row {row} of entry {batch} has a valid key after "
            f"the masked key {key}; pass it as mask instead"
        )
    return valid.sum(-1, dtype=torch.int32)[..., None, None, None]

"""Which route a call would take, before any tensor exists. Each asks the ops' `explain`.

`device` is a torch device, or a target such as `"sm90"`. By default it is this machine's GPU, or
else its CPU. A shape that no kernel supports still runs, on the reference.
"""

from typing import Any

import torch
from torch import Tensor

from opsreg import ops, targets
from opsreg.declare import Op
from opsreg.ops.expect import at_least
from opsreg.registry.entry import REFERENCE

Device = str | torch.device | None


def _route(
    op: Op[..., Any],
    shapes: dict[str, tuple[int, ...]],
    dtype: torch.dtype,
    device: Device,
    training: bool,
) -> str:
    tensors: dict[str, Tensor] = {}
    for name, shape in shapes.items():
        at_least(f"the least size of {name}", min(shape), 0)
        tensors[name] = torch.empty(shape, dtype=dtype, device="meta", requires_grad=training)
    if device is not None and not str(device).startswith("sm"):
        device = targets.of(torch.device(device)).name
    with torch.set_grad_enabled(training):
        return op.explain(**tensors, target=None if device is None else str(device)).route


def triangle_multiplicative_update_route(
    tokens: int,
    pair_width: int,
    hidden: int | None = None,
    *,
    batch: int = 1,
    dtype: torch.dtype = torch.bfloat16,
    device: Device = None,
    training: bool = False,
) -> str:
    hidden = pair_width if hidden is None else hidden
    shapes: dict[str, tuple[int, ...]] = {
        "x": (batch, tokens, tokens, pair_width),
        "p_in_weight": (2 * hidden, pair_width),
        "g_in_weight": (2 * hidden, pair_width),
        "p_out_weight": (pair_width, hidden),
        "g_out_weight": (pair_width, pair_width),
    }
    return _route(ops.triangle_multiplication, shapes, dtype, device, training)


def triangle_attention_route(
    tokens: int,
    heads: int,
    head_width: int,
    *,
    batch: int = 1,
    dtype: torch.dtype = torch.bfloat16,
    device: Device = None,
    training: bool = False,
) -> str:
    shapes = dict.fromkeys("qkv", (batch, tokens, heads, tokens, head_width))
    bias = {"bias": (batch, heads, tokens, tokens)}
    return _route(ops.triangle_attention, {**shapes, **bias}, dtype, device, training)


def attention_pair_bias_route(
    tokens: int,
    pair_width: int,
    heads: int,
    head_width: int,
    *,
    batch: int = 1,
    dtype: torch.dtype = torch.bfloat16,
    device: Device = None,
    training: bool = False,
) -> str:
    """`"reference"` if either the pair's projection or the attention would take that."""
    projection = {"pair": (batch, tokens, tokens, pair_width), "weight": (heads, pair_width)}
    if _route(ops.pair_bias, {**projection}, dtype, device, training) == REFERENCE:
        return REFERENCE
    shapes = dict.fromkeys("qkv", (batch, 1, tokens, heads, head_width))
    bias = {"bias": (batch, heads, tokens, tokens)}
    return _route(ops.pair_bias_attention, {**shapes, **bias}, dtype, device, training)


def triangle_multiplicative_update_inference_shape_is_supported(
    tokens: int, pair_width: int, hidden: int | None = None, **options: Any
) -> bool:
    """The options are `batch`, `dtype` and `device`."""
    route = triangle_multiplicative_update_route(
        tokens, pair_width, hidden, training=False, **options
    )
    return route != REFERENCE


def attention_pair_bias_shape_is_supported(
    tokens: int, pair_width: int, heads: int, head_width: int, **options: Any
) -> bool:
    """The options are `batch`, `dtype`, `device` and `training`."""
    return attention_pair_bias_route(tokens, pair_width, heads, head_width, **options) != REFERENCE

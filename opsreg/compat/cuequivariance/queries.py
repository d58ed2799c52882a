"""Which route a call would take, before any tensor exists. Each asks the ops' `explain`.

`device` is a torch device, or a target such as `"sm90"`. By default it is this machine's GPU, or
else its CPU. A shape that no kernel supports still runs, on the reference.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opsreg import ops, targets
from opsreg.declare import Op
from opsreg.kernels.pair.multiplication.pixels import padded
from opsreg.nn.pair.attention import NORMS
from opsreg.ops.expect import at_least, one_of
from opsreg.registry.entry import REFERENCE

Device = int | str | torch.device | None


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
        device = targets.of(
            torch.device(f"cuda:{device}" if isinstance(device, int) else device)
        ).name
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
    batch: int,
    sequence: int,
    pair_width: int,
    c_hidden: int,
    device: Device,
    direction: str = "outgoing",
    precision: Any = None,
) -> bool:
    """The kernels take either direction and every precision."""
    sizes = sequence, pair_width, c_hidden
    return triangle_multiplicative_update_route(*sizes, batch=batch, device=device) != REFERENCE


def triangle_multiplicative_update_training_shape_is_supported(
    batch: int, sequence: int, pair_width: int, c_hidden: int, device: Device
) -> bool:
    sizes = sequence, pair_width, c_hidden
    route = triangle_multiplicative_update_route(*sizes, batch=batch, device=device, training=True)
    return route != REFERENCE


def triangle_multiplicative_update_is_supported(
    x: Tensor,
    direction: str = "outgoing",
    mask: Tensor | None = None,
    *,
    c_hidden: int,
    precision: Any = None,
) -> bool:
    sizes = x.shape[-2], x.shape[-1], c_hidden
    return triangle_multiplicative_update_route(*sizes, dtype=x.dtype, device=x.device) != REFERENCE


@dataclass(frozen=True)
class TriangleMultiplicativeUpdateInferenceRoute:
    """The kernels fuse every stage or none."""

    projection_owner: str | None
    projection_masks_fused: bool
    output_tail_fused: bool
    complete_fast_path: bool
    rows: int
    padded_rows: int


def triangle_multiplicative_update_inference_route(
    batch: int,
    sequence: int,
    pair_width: int,
    c_hidden: int,
    device: Device,
    direction: str = "outgoing",
    precision: Any = None,
) -> TriangleMultiplicativeUpdateInferenceRoute:
    sizes = sequence, pair_width, c_hidden
    route = triangle_multiplicative_update_route(*sizes, batch=batch, device=device)
    fused, rows = route != REFERENCE, batch * sequence**2
    return TriangleMultiplicativeUpdateInferenceRoute(
        route if fused else None, fused, fused, fused, rows,
        batch * padded(sequence) ** 2 if fused else rows,
    )  # fmt: skip


def attention_pair_bias_shape_is_supported(
    batch: int,
    sequence: int,
    single_dim: int,
    pair_dim: int,
    num_heads: int,
    head_dim: int,
    device: Device,
    *,
    grad: bool,
    norm_kind: str,
) -> bool:
    one_of("norm_kind", norm_kind, NORMS)
    sizes = sequence, pair_dim, num_heads, head_dim
    return attention_pair_bias_route(*sizes, batch=batch, device=device, training=grad) != REFERENCE

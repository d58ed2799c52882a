"""The norm that the UVQK and output stages share."""

import torch.nn.functional as F
from torch import Tensor

from opsreg.ops.ranges import widened


def layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, groups: int | None = None
) -> Tensor:
    """Normalises the rows of x [T, D], in at least float32.

    Weight and bias are [D]. With `groups`, each run of D / groups columns is normalised apart,
    and they are [groups].
    """
    wide = widened(x).unflatten(1, (groups or 1, -1))
    y = F.layer_norm(wide, wide.shape[-1:], eps=eps)
    if weight is not None:
        y = y * (weight[:, None] if groups else weight)
    if bias is not None:
        y = y + (bias[:, None] if groups else bias)
    return y.flatten(1).to(x.dtype)


def torch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, groups: int | None = None
) -> Tensor:
    """`layer_norm` as `nn.LayerNorm` and `nn.GroupNorm` spell it."""
    if groups is None:
        return F.layer_norm(x, x.shape[1:], weight, bias, eps)
    return F.group_norm(x.unflatten(1, (groups, -1)), groups, weight, bias, eps).flatten(1)


def float32_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, groups: int | None = None
) -> Tensor:
    """`torch_norm` between casts to float32 and back."""
    weight, bias = (w if w is None else w.float() for w in (weight, bias))
    return torch_norm(x.float(), weight, bias, eps, groups).to(x.dtype)

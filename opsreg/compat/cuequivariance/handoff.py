"""Makes the next attention's masked bias, which `attention_pair_bias_masked_cache` takes."""

import torch
from torch import Tensor, nn

from opsreg import ops
from opsreg.compat.cuequivariance.triangle import like
from opsreg.nn.pair.attention import NORMS, projected
from opsreg.ops.expect import FLOATS, Shapes, one_of


def _updated(pair_repr: Tensor, transition: Tensor, mask: Tensor | None) -> Tensor:
    shapes = Shapes()
    shapes.expect("pair_repr", pair_repr, "batch tokens tokens width", FLOATS)
    shapes.expect("transition", transition, "batch tokens tokens width", FLOATS)
    updated = pair_repr + transition
    if mask is None:
        return updated
    shapes.expect("mask", mask, "batch tokens tokens" if mask.ndim > 2 else "batch tokens")
    kept = mask if mask.ndim > 2 else mask[:, :, None] * mask[:, None]
    return updated * kept[..., None].to(updated.dtype)


def pair_update_finalize_masked_attention_bias(
    pair_repr: Tensor,
    transition: Tensor,
    mask: Tensor | None,
    w_ln_z: Tensor | None,
    w_proj_z: Tensor,
    b_proj_z: Tensor | None = None,
    eps: float = 1e-5,
    inf: float = 1e6,
    *,
    norm_kind: str = "rms_norm",
    b_ln_z: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """pair_repr + transition, zero for masked tokens, and its cache. `mask` is [B, N]."""
    one_of("norm_kind", norm_kind, NORMS)
    pair = _updated(pair_repr, transition, mask)
    cache = ops.pair_bias(
        pair, w_proj_z, b_proj_z, w_ln_z, b_ln_z, mask, norm=norm_kind, eps=eps, inf=inf
    )
    return pair, cache


def pair_update_finalize_masked_attention_bias_from_modules(
    pair_repr: Tensor,
    transition: Tensor,
    mask: Tensor | None,
    *,
    pair_norm: nn.Module | None,
    pair_proj: nn.Module,
    inf: float = 1e6,
) -> tuple[Tensor, Tensor]:
    """The same, with the norm's kind, eps and parameters from its module. None skips the norm."""
    pair = _updated(pair_repr, transition, mask)
    return projected(pair, pair_norm, pair_proj, mask=mask, inf=inf)


def pair_update_finalize_from_modules(
    pair: Tensor,
    update: Tensor,
    mask: Tensor | None,
    ln_z: nn.Module | None,
    proj_z: nn.Module,
    inf: float = 1e6,
) -> tuple[Tensor, Tensor]:
    """In one pass, by `ops.pair_update_bias`, which leaves the pair unmasked."""
    return projected(pair, ln_z, proj_z, update, mask=mask, inf=inf)


def attention_pair_bias_mask_from_normalized(
    normalized: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    pair_mask: Tensor,
    mask_value: float = -1e4,
) -> Tensor:
    """The bias [B, H, Q, K] of a normalised pair, with `mask_value` where the mask is false."""
    shapes = Shapes()
    shapes.expect("normalized", normalized, "batch queries keys width", FLOATS)
    shapes.expect("weight", weight, "heads width", FLOATS)
    shapes.expect("pair_mask", pair_mask, "batch queries keys")
    out = ops.pair_bias(normalized, *like(normalized, weight, bias), norm=None)
    return torch.where(pair_mask[:, None] != 0, out, mask_value)

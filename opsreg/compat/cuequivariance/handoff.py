"""Makes the next attention's masked bias, which `attention_pair_bias_masked_cache` takes."""

from torch import Tensor, nn

from opsreg import ops
from opsreg.nn.pair.attention import NORMS, projected
from opsreg.ops.expect import one_of


def pair_update_finalize_masked_attention_bias(
    pair: Tensor,
    update: Tensor,
    mask: Tensor | None,
    w_ln_z: Tensor | None,
    w_proj_z: Tensor,
    b_proj_z: Tensor | None = None,
    eps: float = 1e-5,
    inf: float = 1e6,
    norm_kind: str = "rms_norm",
    *,
    b_ln_z: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """pair + update and its cache, by `ops.pair_update_bias`. `mask` is [B, N] or [B, N, N]."""
    one_of("norm_kind", norm_kind, NORMS)
    return ops.pair_update_bias(
        pair, update, w_proj_z, b_proj_z, w_ln_z, b_ln_z, mask, norm=norm_kind, eps=eps, inf=inf
    )


def pair_update_finalize_from_modules(
    pair: Tensor,
    update: Tensor,
    mask: Tensor | None,
    ln_z: nn.Module | None,
    proj_z: nn.Module,
    inf: float = 1e6,
) -> tuple[Tensor, Tensor]:
    """The same, with the norm's kind, eps and parameters from its module. None skips the norm."""
    return projected(pair, ln_z, proj_z, update, mask=mask, inf=inf)


def attention_pair_bias_mask_from_normalized(
    pair_normalized: Tensor,
    mask: Tensor | None,
    w_proj_z: Tensor,
    b_proj_z: Tensor | None = None,
    inf: float = 1e6,
) -> Tensor:
    """The cache of a pair [B, Q, K, Z] that is already normalised, under a mask [B, Q, K]."""
    return ops.pair_bias(pair_normalized, w_proj_z, b_proj_z, mask=mask, norm=None, inf=inf)

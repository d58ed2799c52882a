"""The pair operations of `cuequivariance_torch` 0.12.

`triangle_multiplicative_update`, `triangle_attention`, `mask_to_kv_lengths`, `attention_pair_bias`
and `TriMulPrecision` have its signatures. It publishes none for the rest, so theirs are ours.
"""

from opsreg.compat.cuequivariance.attention import (
    attention_pair_bias,
    attention_pair_bias_from_modules,
    attention_pair_bias_masked_cache,
    attention_pair_bias_packed,
)
from opsreg.compat.cuequivariance.handoff import (
    attention_pair_bias_mask_from_normalized,
    pair_update_finalize_from_modules,
    pair_update_finalize_masked_attention_bias,
)
from opsreg.compat.cuequivariance.queries import (
    attention_pair_bias_route,
    attention_pair_bias_shape_is_supported,
    triangle_attention_route,
    triangle_multiplicative_update_inference_shape_is_supported,
    triangle_multiplicative_update_route,
)
from opsreg.compat.cuequivariance.triangle import (
    TriMulPrecision,
    mask_to_kv_lengths,
    stack_triangle_parameters,
    triangle_attention,
    triangle_multiplicative_update,
    triangle_multiplicative_update_split,
)

__all__ = [
    "TriMulPrecision",
    "attention_pair_bias",
    "attention_pair_bias_from_modules",
    "attention_pair_bias_mask_from_normalized",
    "attention_pair_bias_masked_cache",
    "attention_pair_bias_packed",
    "attention_pair_bias_route",
    "attention_pair_bias_shape_is_supported",
    "mask_to_kv_lengths",
    "pair_update_finalize_from_modules",
    "pair_update_finalize_masked_attention_bias",
    "stack_triangle_parameters",
    "triangle_attention",
    "triangle_attention_route",
    "triangle_multiplicative_update",
    "triangle_multiplicative_update_inference_shape_is_supported",
    "triangle_multiplicative_update_route",
    "triangle_multiplicative_update_split",
]

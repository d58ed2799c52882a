"""The pair operations of `cuequivariance_torch` and `cuequivariance_ops_torch` 0.12."""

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
    pair_update_finalize_masked_attention_bias_from_modules,
)
from opsreg.compat.cuequivariance.queries import (
    TriangleMultiplicativeUpdateInferenceRoute,
    attention_pair_bias_route,
    attention_pair_bias_shape_is_supported,
    triangle_attention_route,
    triangle_multiplicative_update_inference_route,
    triangle_multiplicative_update_inference_shape_is_supported,
    triangle_multiplicative_update_is_supported,
    triangle_multiplicative_update_route,
    triangle_multiplicative_update_training_shape_is_supported,
)
from opsreg.compat.cuequivariance.triangle import (
    TriMulPrecision,
    mask_to_kv_lengths,
    stack_triangle_parameters,
    triangle_attention,
    triangle_multiplicative_update,
    triangle_multiplicative_update_split,
    triangle_multiplicative_update_split_parameters,
)

__all__ = [
    "TriMulPrecision",
    "TriangleMultiplicativeUpdateInferenceRoute",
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
    "pair_update_finalize_masked_attention_bias_from_modules",
    "stack_triangle_parameters",
    "triangle_attention",
    "triangle_attention_route",
    "triangle_multiplicative_update",
    "triangle_multiplicative_update_inference_route",
    "triangle_multiplicative_update_inference_shape_is_supported",
    "triangle_multiplicative_update_is_supported",
    "triangle_multiplicative_update_route",
    "triangle_multiplicative_update_split",
    "triangle_multiplicative_update_split_parameters",
    "triangle_multiplicative_update_training_shape_is_supported",
]

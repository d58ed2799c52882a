"""The ops. A jagged tensor is `values` [T, ...] with `offsets` [B + 1]: sequence b owns rows
offsets[b] to offsets[b + 1] - 1. Rows that no sequence owns are never read, and come out as zero.
"""

from opsreg.ops.embedding.insert import hash_insert
from opsreg.ops.embedding.rows import embedding_gather, embedding_reset
from opsreg.ops.embedding.table import hash_buckets, hash_erase, hash_find
from opsreg.ops.embedding.tiers import embedding_gather_cached, embedding_promote, embedding_serve
from opsreg.ops.embedding.update import embedding_update
from opsreg.ops.equivariant.polynomial import segmented_polynomial
from opsreg.ops.hstu.attention import hstu_attention, hstu_delta_attention
from opsreg.ops.hstu.layer import hstu_attention_layer
from opsreg.ops.hstu.output import hstu_output
from opsreg.ops.hstu.paged_attention import hstu_paged_attention
from opsreg.ops.hstu.position import hstu_position_time
from opsreg.ops.hstu.swish import hstu_norm
from opsreg.ops.hstu.uvqk import hstu_uvqk
from opsreg.ops.jagged.bmm import jagged_bmm
from opsreg.ops.jagged.concat import jagged_concat, jagged_split
from opsreg.ops.jagged.offsets import jagged_offsets
from opsreg.ops.jagged.padding import jagged_from_padded, jagged_to_padded
from opsreg.ops.moe.experts import moe_experts
from opsreg.ops.moe.fp8 import grouped_mm_fp8, moe_experts_fp8, quantize_fp8
from opsreg.ops.moe.grouped_mm import grouped_mm
from opsreg.ops.moe.permutation import moe_permute, moe_unpermute
from opsreg.ops.moe.routing import topk_softmax
from opsreg.ops.paged.attention import paged_attention
from opsreg.ops.paged.mla import paged_mla
from opsreg.ops.paged.write import paged_write
from opsreg.ops.pair.bias import pair_bias, pair_update_bias
from opsreg.ops.pair.multiplication import triangle_multiplication, triangle_multiplication_split
from opsreg.ops.pair.pair_bias_attention import pair_bias_attention
from opsreg.ops.pair.triangle_attention import triangle_attention, triangle_attention_aux
from opsreg.ops.retrieval.search import topk_items
from opsreg.ops.retrieval.softmax import sampled_softmax

__all__ = [
    "embedding_gather",
    "embedding_gather_cached",
    "embedding_promote",
    "embedding_reset",
    "embedding_serve",
    "embedding_update",
    "grouped_mm",
    "grouped_mm_fp8",
    "hash_buckets",
    "hash_erase",
    "hash_find",
    "hash_insert",
    "hstu_attention",
    "hstu_attention_layer",
    "hstu_delta_attention",
    "hstu_norm",
    "hstu_output",
    "hstu_paged_attention",
    "hstu_position_time",
    "hstu_uvqk",
    "jagged_bmm",
    "jagged_concat",
    "jagged_from_padded",
    "jagged_offsets",
    "jagged_split",
    "jagged_to_padded",
    "moe_experts",
    "moe_experts_fp8",
    "moe_permute",
    "moe_unpermute",
    "paged_attention",
    "paged_mla",
    "paged_write",
    "pair_bias",
    "pair_bias_attention",
    "pair_update_bias",
    "quantize_fp8",
    "sampled_softmax",
    "segmented_polynomial",
    "topk_items",
    "topk_softmax",
    "triangle_attention",
    "triangle_attention_aux",
    "triangle_multiplication",
    "triangle_multiplication_split",
]

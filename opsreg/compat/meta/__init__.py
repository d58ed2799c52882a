"""Meta's generative-recommenders, with its argument names and its checkpoints' keys.

`kernel`, `enable_tma`, `sort_by_length`, `is_inference` and the `recompute` flags are accepted.
None of them changes a result, and routing still decides what runs. `recompute_uvqk` is honoured.
"""

from opsreg.compat.meta.dense import addmm, layer_norm, rms_norm, swish_layer_norm
from opsreg.compat.meta.functions import (
    add_timestamp_positional_embeddings,
    delta_hstu_mha,
    hstu_compute_output,
    hstu_compute_uqvk,
    hstu_mha,
    hstu_preprocess_and_attention,
)
from opsreg.compat.meta.hammer import HammerKernel
from opsreg.compat.meta.installing import install
from opsreg.compat.meta.jagged import (
    concat_2D_jagged,
    concat_2D_jagged_multirow,
    hstu_concat_l2_embeddings,
    hstu_split_l2_embeddings,
    jagged_dense_bmm_broadcast_add,
    split_2D_jagged,
    split_2D_jagged_multirow,
)
from opsreg.compat.meta.modules import HSTUPositionalEncoder, STULayer, STULayerConfig, STUStack
from opsreg.compat.meta.research import research_hstu

__all__ = [
    "HSTUPositionalEncoder",
    "HammerKernel",
    "STULayer",
    "STULayerConfig",
    "STUStack",
    "add_timestamp_positional_embeddings",
    "addmm",
    "concat_2D_jagged",
    "concat_2D_jagged_multirow",
    "delta_hstu_mha",
    "hstu_compute_output",
    "hstu_compute_uqvk",
    "hstu_concat_l2_embeddings",
    "hstu_mha",
    "hstu_preprocess_and_attention",
    "hstu_split_l2_embeddings",
    "install",
    "jagged_dense_bmm_broadcast_add",
    "layer_norm",
    "research_hstu",
    "rms_norm",
    "split_2D_jagged",
    "split_2D_jagged_multirow",
    "swish_layer_norm",
]

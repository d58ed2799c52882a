"""Meta's generative-recommenders, with its argument names and its checkpoints' keys.

`kernel`, `enable_tma`, `sort_by_length`, `is_inference` and the `recompute` flags are accepted.
None of them changes a result, and routing still decides what runs. `recompute_uvqk` is honoured.
"""

from opsreg.compat.meta.functions import (
    add_timestamp_positional_embeddings,
    concat_2D_jagged,
    delta_hstu_mha,
    hstu_compute_output,
    hstu_compute_uqvk,
    hstu_mha,
    jagged_dense_bmm_broadcast_add,
    split_2D_jagged,
)
from opsreg.compat.meta.hammer import HammerKernel
from opsreg.compat.meta.modules import HSTUPositionalEncoder, STULayer, STULayerConfig, STUStack
from opsreg.compat.meta.research import research_hstu

__all__ = [
    "HSTUPositionalEncoder",
    "HammerKernel",
    "STULayer",
    "STULayerConfig",
    "STUStack",
    "add_timestamp_positional_embeddings",
    "concat_2D_jagged",
    "delta_hstu_mha",
    "hstu_compute_output",
    "hstu_compute_uqvk",
    "hstu_mha",
    "jagged_dense_bmm_broadcast_add",
    "research_hstu",
    "split_2D_jagged",
]

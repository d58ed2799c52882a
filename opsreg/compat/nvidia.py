"""The attention, the ranking checkpoints and the DynamicEmb dumps of NVIDIA's recsys-examples."""

from torch import Tensor

from opsreg import ops
from opsreg.compat.dynamicemb import dump_embeddings, load_embeddings
from opsreg.compat.nvidia_ranker import load_ranker
from opsreg.ops.expect import one_of

__all__ = ["dump_embeddings", "hstu_mha", "load_embeddings", "load_ranker"]


def hstu_mha(
    max_seq_len: int,
    alpha: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    causal: bool = True,
    dropout_pr: float = 0.0,
    training: bool = True,
    num_targets: Tensor | None = None,
    num_contextuals: int | Tensor | None = None,
    max_attn_len: int | None = None,
    target_group_size: int = 1,
    scaling_seqlen: int = -1,
) -> Tensor:
    one_of("causal", causal, [True])
    context_lengths = num_contextuals if isinstance(num_contextuals, Tensor) else None
    shared = None if isinstance(num_contextuals, Tensor) else num_contextuals
    return ops.hstu_attention(
        q, k, v, seq_offsets,
        max_len=max_seq_len,
        alpha=alpha,
        divisor=max_seq_len if scaling_seqlen == -1 else scaling_seqlen,
        num_targets=num_targets,
        context=0 if shared is None else shared,
        context_lengths=context_lengths,
        window=0 if max_attn_len is None else max_attn_len,
        target_group=target_group_size,
        dropout=dropout_pr if training else 0.0,
    )  # fmt: skip

"""Meta's HSTU functions. `max_seq_len` is both our bound and, in attention, our divisor."""

from torch import Tensor

from opsreg import _torch, ops
from opsreg.compat.meta.hammer import HammerKernel, time_rows
from opsreg.compat.meta.jagged import even_shares
from opsreg.ops.expect import Shapes, one_of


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
    attn_scale: Tensor | None = None,
    max_attn_len: int = 0,
    contextual_seq_len: int = 0,
    min_full_attn_seq_len: int = 0,
    sort_by_length: bool = False,
    kernel: HammerKernel = HammerKernel.PYTORCH,
    enable_tma: bool = False,
) -> Tensor:
    one_of("causal", causal, [True])
    return ops.hstu_attention(
        q, k, v, seq_offsets,
        max_len=max_seq_len,
        alpha=alpha,
        divisor=max_seq_len if attn_scale is None else 1,
        scale=attn_scale,
        num_targets=targets_among(q, num_targets),
        context=contextual_seq_len,
        window=max_attn_len,
        full_tail=min_full_attn_seq_len,
        dropout=dropout_pr if training else 0.0,
    )  # fmt: skip


def delta_hstu_mha(
    max_seq_len: int,
    alpha: float,
    delta_q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    num_targets: Tensor | None = None,
    max_attn_len: int = 0,
    contextual_seq_len: int = 0,
    kernel: HammerKernel = HammerKernel.PYTORCH,
    enable_tma: bool = False,
) -> Tensor:
    delta, query_offsets = even_shares("delta_q", delta_q, seq_offsets)
    return ops.hstu_delta_attention(
        delta_q, k, v, query_offsets, seq_offsets,
        max_len=max_seq_len,
        max_queries=delta,
        alpha=alpha,
        divisor=max_seq_len,
        num_targets=num_targets,
        context=contextual_seq_len,
        window=max_attn_len,
    )  # fmt: skip


def hstu_compute_uqvk(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    norm_eps: float,
    num_heads: int,
    attn_dim: int,
    hidden_dim: int,
    uvqk_weight: Tensor,
    uvqk_bias: Tensor,
    kernel: HammerKernel = HammerKernel.PYTORCH,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return ops.hstu_uvqk(
        x, uvqk_weight, uvqk_bias, norm_weight, norm_bias,
        heads=num_heads, qk_width=attn_dim, v_width=hidden_dim, eps=norm_eps,
    )  # fmt: skip


def hstu_preprocess_and_attention(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    norm_eps: float,
    num_heads: int,
    attn_dim: int,
    hidden_dim: int,
    uvqk_weight: Tensor,
    uvqk_bias: Tensor,
    max_seq_len: int,
    seq_offsets: Tensor,
    attn_alpha: float,
    causal: bool,
    num_targets: Tensor | None,
    max_attn_len: int,
    contextual_seq_len: int,
    recompute_uvqk_in_backward: bool,
    recompute_normed_x_in_backward: bool,
    sort_by_length: bool,
    prefill: bool = False,
    kernel: HammerKernel = HammerKernel.PYTORCH,
    enable_tma: bool | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """u, the attention's result, k and v. The last two come even without `prefill`."""
    u, q, k, v = hstu_compute_uqvk(
        x, norm_weight, norm_bias, norm_eps, num_heads, attn_dim, hidden_dim, uvqk_weight, uvqk_bias
    )
    attended = hstu_mha(
        max_seq_len, attn_alpha, q, k, v, seq_offsets, causal,
        num_targets=num_targets, max_attn_len=max_attn_len, contextual_seq_len=contextual_seq_len,
    )  # fmt: skip
    return u, attended.flatten(1), k, v


def hstu_compute_output(
    attn: Tensor,
    u: Tensor,
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    norm_eps: float,
    output_weight: Tensor,
    num_heads: int,
    linear_dim: int,
    dropout_ratio: float,
    training: bool,
    concat_u: bool,
    concat_x: bool,
    mul_u_activation_type: str,
    group_norm: bool,
    recompute_y_in_backward: bool = False,
    kernel: HammerKernel = HammerKernel.PYTORCH,
) -> Tensor:
    if group_norm:
        shapes = Shapes()
        shapes.define("width", num_heads * linear_dim, "num_heads and linear_dim")
        shapes.expect("attn", attn, "tokens width")
        concat_u = concat_x = concat_u and concat_x
    return ops.hstu_output(
        attn, u, x, output_weight, None, norm_weight, norm_bias,
        eps=norm_eps,
        norm_groups=num_heads if group_norm else None,
        activation="none" if group_norm else mul_u_activation_type,
        concat_u=concat_u,
        concat_attention="raw" if concat_x else None,
        dropout=dropout_ratio if training else 0.0,
    )  # fmt: skip


def add_timestamp_positional_embeddings(
    alpha: float,
    max_seq_len: int,
    max_contextual_seq_len: int,
    position_embeddings_weight: Tensor,
    timestamp_embeddings_weight: Tensor,
    seq_offsets: Tensor,
    seq_lengths: Tensor,
    seq_embeddings: Tensor,
    timestamps: Tensor,
    num_targets: Tensor | None = None,
    interleave_targets: bool = False,
    time_bucket_fn: str = "sqrt",
    kernel: HammerKernel = HammerKernel.PYTORCH,
) -> Tensor:
    if num_targets is not None:  # More targets than rows mean what as many do.
        num_targets = (num_targets * (2 if interleave_targets else 1)).clamp(max=seq_lengths)
    return ops.hstu_position_time(
        seq_embeddings, seq_offsets, timestamps,
        position_embeddings_weight, time_rows(timestamp_embeddings_weight, kernel), num_targets,
        alpha=alpha, context=max_contextual_seq_len, time_buckets=time_bucket_fn, round_terms=True,
    )  # fmt: skip


def targets_among(rows: Tensor, num_targets: Tensor | None) -> Tensor | None:
    """Meta's stochastic depth skips a layer by emptying every sequence, and keeps their targets."""
    return None if _torch.is_known(rows.shape[0] == 0) else num_targets

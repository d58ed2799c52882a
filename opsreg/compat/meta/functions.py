"""Meta's HSTU functions. `max_seq_len` is both our bound and, in attention, our divisor."""

from typing import Any

import torch
from torch import Tensor

from opsreg import ops
from opsreg.compat.meta.hammer import HammerKernel, time_rows
from opsreg.errors import ArgumentError
from opsreg.ops.expect import INTEGERS, Shapes, fails, one_of


def concat_2D_jagged(
    max_seq_len: int,
    values_left: Tensor,
    values_right: Tensor,
    max_len_left: int | None = None,
    max_len_right: int | None = None,
    offsets_left: Tensor | None = None,
    offsets_right: Tensor | None = None,
    kernel: HammerKernel = HammerKernel.PYTORCH,
) -> Tensor:
    if offsets_left is None and offsets_right is None:
        length = _dense_length("left", max_len_left)
        batch = values_left.shape[0] // max(length, 1)
    else:
        batch = _batch(offsets_left, offsets_right)
    left = _side("left", offsets_left, max_len_left, batch, values_left, values_left.shape[0])
    right = _side("right", offsets_right, max_len_right, batch, values_left, values_right.shape[0])
    return ops.jagged_concat(values_left, values_right, left, right)


def split_2D_jagged(
    max_seq_len: int,
    values: Tensor,
    total_len_left: int | None = None,
    total_len_right: int | None = None,
    max_len_left: int | None = None,
    max_len_right: int | None = None,
    offsets_left: Tensor | None = None,
    offsets_right: Tensor | None = None,
    kernel: HammerKernel = HammerKernel.PYTORCH,
) -> tuple[Tensor, Tensor]:
    """It reads from the device only if both sides are jagged and neither total is given."""
    batch, rows = _batch(offsets_left, offsets_right), values.shape[0]
    left = _side("left", offsets_left, max_len_left, batch, values)
    right = _side("right", offsets_right, max_len_right, batch, values)
    left_rows: Any
    if offsets_left is None:
        left_rows = batch * _dense_length("left", max_len_left)
    elif offsets_right is None:
        left_rows = rows - batch * _dense_length("right", max_len_right)
    elif total_len_left is not None:
        left_rows = total_len_left
    else:
        left_rows = left[-1].item() if total_len_right is None else rows - total_len_right
    if total_len_right is not None and fails(left_rows + total_len_right == rows):
        raise ArgumentError(
            f"total_len_right is {total_len_right}, but values has {rows} rows, "
            f"of which the left side takes {left_rows}"
        )
    return ops.jagged_split(values, left, right, left_rows)


def jagged_dense_bmm_broadcast_add(
    max_seq_len: int,
    seq_offsets: Tensor,
    jagged: Tensor,
    dense: Tensor,
    bias: Tensor,
    kernel: HammerKernel = HammerKernel.PYTORCH,
) -> Tensor:
    return ops.jagged_bmm(jagged, seq_offsets, dense, bias, max_len=max_seq_len)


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
        num_targets=num_targets,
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
    if interleave_targets and num_targets is not None:
        num_targets = 2 * num_targets
    return ops.hstu_position_time(
        seq_embeddings, seq_offsets, timestamps,
        position_embeddings_weight, time_rows(timestamp_embeddings_weight, kernel), num_targets,
        alpha=alpha, context=max_contextual_seq_len, time_buckets=time_bucket_fn,
    )  # fmt: skip


def even_shares(name: str, values: Tensor, offsets: Tensor) -> tuple[int, Tensor]:
    """How many rows of `values` each sequence in `offsets` gets, and those rows' offsets."""
    batch, rows = _batch(offsets, None), values.shape[0]
    share = rows // batch if batch > 0 else 0
    if fails(share * batch == rows):
        raise ArgumentError(f"{name} has {rows} rows, but needs equally many for {batch} sequences")
    return share, torch.arange(batch + 1, device=values.device) * share


def _batch(left: Tensor | None, right: Tensor | None) -> int:
    offsets = right if left is None else left
    if offsets is None:
        raise ArgumentError("offsets_left and offsets_right are both None, but one is needed")
    Shapes().expect("offsets", offsets, "entries", INTEGERS)
    return offsets.shape[0] - 1


def _dense_length(side: str, max_len: int | None) -> int:
    if max_len is None:
        raise ArgumentError(f"offsets_{side} and max_len_{side} are both None, but one is needed")
    return max_len


def _side(
    side: str,
    offsets: Tensor | None,
    max_len: int | None,
    batch: int,
    like: Tensor,
    rows: int | None = None,
) -> Tensor:
    """The side's offsets. Without them, every sequence has `max_len` rows."""
    if offsets is not None:
        return offsets
    length = _dense_length(side, max_len)
    if rows is not None and fails(rows == batch * length):
        raise ArgumentError(
            f"values_{side} has {rows} rows, but needs {batch} times max_len_{side}, {length}"
        )
    return torch.arange(batch + 1, device=like.device) * length

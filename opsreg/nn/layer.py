"""One HSTU layer. Its arithmetic is a function of its weights, which `compat` names otherwise."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opsreg.nn.config import HSTUConfig
from opsreg.ops import (
    hstu_attention,
    hstu_attention_layer,
    hstu_delta_attention,
    hstu_output,
    hstu_paged_attention,
    hstu_uvqk,
    jagged_concat,
    paged_write,
)
from opsreg.ops.hstu.output import gated_parts

_PROJECTIONS = ("uvqk_weight", "output_weight", "uvqk_bias", "output_bias")
"""The first of the `Weights`."""


class Weights(NamedTuple):
    uvqk_weight: Tensor
    output_weight: Tensor
    uvqk_bias: Tensor | None = None
    output_bias: Tensor | None = None
    input_norm_weight: Tensor | None = None
    input_norm_bias: Tensor | None = None
    output_norm_weight: Tensor | None = None
    output_norm_bias: Tensor | None = None
    position_bias: Tensor | None = None
    time_bias: Tensor | None = None


class Past(NamedTuple):
    """One layer's cached rows, which come before the new ones."""

    k: Tensor
    v: Tensor
    offsets: Tensor

    def attend(self, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, **options: Any) -> Tensor:
        k = jagged_concat(self.k, k, self.offsets, offsets)
        v = jagged_concat(self.v, v, self.offsets, offsets)
        return hstu_delta_attention(q, k, v, offsets, self.offsets + offsets, **options)


class PagedPast(NamedTuple):
    """The same in pages, to which the new rows that have a slot are added."""

    key_cache: Tensor
    value_cache: Tensor
    page_table: Tensor
    cached_lengths: Tensor
    slots: Tensor

    def attend(self, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, **options: Any) -> Tensor:
        # Reading only after the write lets the compiler keep the write in place.
        paged_write(self.key_cache, self.value_cache, k.detach(), v.detach(), self.slots)
        return hstu_paged_attention(q, k, v, offsets, *self[:4], **options)


def initial_weights(c: HSTUConfig) -> Weights:
    hv = c.heads * c.v_width
    columns = 2 * (hv + c.heads * c.qk_width)
    parts = gated_parts(c.concat_u, c.concat_attention)
    scales = c.heads if c.group_norm else hv
    uvqk = torch.empty(c.width, columns)
    # The paper's layer, which alone has no alpha to temper its scores, starts them small.
    uvqk = uvqk.normal_(0, 0.02) if c.alpha == 1 else nn.init.xavier_uniform_(uvqk)
    distances = 2 * c.relative_positions - 1
    return Weights(
        uvqk_weight=uvqk,
        output_weight=nn.init.xavier_uniform_(torch.empty(parts * hv, c.width)),
        uvqk_bias=torch.zeros(columns) if c.uvqk_bias else None,
        output_bias=(2 * torch.rand(c.width) - 1) * (parts * hv) ** -0.5 if c.output_bias else None,
        input_norm_weight=torch.ones(c.width) if c.affine_norms else None,
        input_norm_bias=torch.zeros(c.width) if c.affine_norms else None,
        output_norm_weight=torch.ones(scales) if c.affine_norms else None,
        output_norm_bias=torch.zeros(scales) if c.affine_norms else None,
        position_bias=0.02 * torch.randn(distances) if c.relative_positions else None,
        time_bias=0.02 * torch.randn(c.time_buckets) if c.time_buckets else None,
    )


def run_layer(
    c: HSTUConfig, w: Weights, x: Tensor, offsets: Tensor, *, training: bool, **attention: Any
) -> Tensor:
    """The layer as one op. `attention` holds keywords of `hstu_attention`."""
    return hstu_attention_layer(
        x, offsets, **_like(x, w)._asdict(), **_attention_options(c, attention),
        heads=c.heads, qk_width=c.qk_width, v_width=c.v_width, eps=c.eps, silu_all=c.silu_all,
        group_norm=c.group_norm, concat_u=c.concat_u, concat_attention=c.concat_attention,
        dropout=c.dropout if training else 0.0,
        recompute=c.recompute or not torch.is_grad_enabled(),
    )  # fmt: skip


def run_stages(
    c: HSTUConfig,
    w: Weights,
    x: Tensor,
    offsets: Tensor,
    *,
    training: bool,
    past: Past | PagedPast | None = None,
    **attention: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """The layer op by op, for a cache: its output, and the keys and values of x's rows."""
    w = _like(x, w)
    u, q, k, v = hstu_uvqk(
        x, w.uvqk_weight, w.uvqk_bias, w.input_norm_weight, w.input_norm_bias,
        heads=c.heads, qk_width=c.qk_width, v_width=c.v_width, eps=c.eps, silu_all=c.silu_all,
    )  # fmt: skip
    tables = {"position_bias": w.position_bias, "time_bias": w.time_bias}
    options = _attention_options(c, tables | attention)
    attend: Any = hstu_attention if past is None else past.attend
    attended = attend(q, k, v, offsets, **options)
    out = hstu_output(
        attended.flatten(1), u, x, w.output_weight, w.output_bias,
        w.output_norm_weight, w.output_norm_bias,
        eps=c.eps, norm_groups=c.heads if c.group_norm else None, concat_u=c.concat_u,
        concat_attention=c.concat_attention, dropout=c.dropout if training else 0.0,
    )  # fmt: skip
    return out, k, v


def _like(x: Tensor, w: Weights) -> Weights:
    """With the two projections in x's dtype."""
    given = zip(_PROJECTIONS, w, strict=False)
    cast = {name: y.to(x.dtype) for name, y in given if y is not None and y.dtype != x.dtype}
    return w._replace(**cast) if cast else w


def _attention_options(c: HSTUConfig, given: dict[str, Any]) -> dict[str, Any]:
    alpha = c.qk_width**-0.5 if c.alpha is None else c.alpha
    mask = {"context": c.context, "window": c.window, "target_group": c.target_group}
    return {"alpha": alpha, "divisor": c.divisor, **mask, **given}


class HSTULayer(nn.Module):
    """The UVQK stage, attention and the output stage, from [T, width] to [T, width]."""

    def __init__(self, config: HSTUConfig) -> None:
        super().__init__()
        self.config = config
        for name, value in initial_weights(config)._asdict().items():
            self.register_parameter(name, None if value is None else nn.Parameter(value))

    def forward(
        self,
        x: Tensor,
        offsets: Tensor,
        *,
        max_len: int,
        num_targets: Tensor | None = None,
        context_lengths: Tensor | None = None,
        timestamps: Tensor | None = None,
        query_timestamps: Tensor | None = None,
    ) -> Tensor:
        """The keywords are those of `opsreg.ops.hstu_attention`."""
        return run_layer(
            self.config, self._weights(), x, offsets, training=self.training, max_len=max_len,
            num_targets=num_targets, context_lengths=context_lengths,
            timestamps=timestamps, query_timestamps=query_timestamps,
        )  # fmt: skip

    def _run(self, x: Tensor, offsets: Tensor, **options: Any) -> tuple[Tensor, Tensor, Tensor]:
        options = {"training": self.training, **options}
        return run_stages(self.config, self._weights(), x, offsets, **options)

    def _weights(self) -> Weights:
        return Weights(*[getattr(self, name) for name in Weights._fields])

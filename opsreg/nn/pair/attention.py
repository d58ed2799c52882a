"""Attention over single tokens under a pair's bias, and the steps of it that `compat` shares."""

from typing import Any

import torch
from torch import Tensor, nn

from opsreg.errors import ArgumentError
from opsreg.ops import pair_bias, pair_bias_attention, pair_update_bias
from opsreg.ops.expect import FLOATS, Shapes, at_least, fails, one_of
from opsreg.ops.pair.bias import masked
from opsreg.ops.ranges import widened

NORMS: dict[str, type[nn.Module]] = {"layer_norm": nn.LayerNorm, "rms_norm": nn.RMSNorm}


def gated_attention(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor, bias: Tensor, mask: Tensor | None,
    heads: int, scale: float | None, inf: float,
) -> Tensor:  # fmt: skip
    """Of [B · M, N, heads · A], under a bias [B, heads, N, N] and a mask [B, N] or [B · M, N]."""
    at_least("the head count", heads, 1)
    shapes = Shapes()
    shapes.define("heads", heads, "the head count")
    shapes.expect("the projected single", q, "samples tokens inner")
    shapes.expect("the projected pair", bias, "batch heads tokens tokens", FLOATS)
    samples, tokens, inner, batch = (shapes[n] for n in ("samples", "tokens", "inner", "batch"))
    if inner % heads:
        raise ArgumentError(f"the head count is {heads}, but must divide the inner width, {inner}")
    each = 1 if samples == batch else samples // max(batch, 1)
    if fails(each * batch == samples):
        raise ArgumentError(f"the single's batch is {samples}, no multiple of the pair's, {batch}")
    if mask is not None:
        by_entry = mask.ndim > 0 and bool(mask.shape[0] == batch)
        shapes.expect("mask", mask, "batch tokens" if by_entry else "samples tokens")
        mask = mask if by_entry else mask.reshape(batch, each, tokens)
    q, k, v = (x.reshape(batch, each, tokens, heads, inner // heads) for x in (q, k, v))
    out = pair_bias_attention(q, k, v, bias, mask, scale=scale, inf=inf)
    return gate.sigmoid() * out.reshape(gate.shape)


def projected(
    pair: Tensor,
    norm: nn.Module | None,
    linear: nn.Module,
    update: Tensor | None = None,
    **masking: Any,
) -> tuple[Tensor, Tensor]:
    """The pair with any update added, and its bias. Layers that are not torch's own are called."""
    kind = next((name for name, own in NORMS.items() if _runs_as(norm, own)), None)
    if not _runs_as(linear, nn.Linear) or (norm is not None and kind is None):
        pair = pair if update is None else (pair + update).to(pair.dtype)
        out = linear(pair if norm is None else norm(pair)).permute(0, 3, 1, 2)
        return pair, masked(out, **masking) if masking else out
    given: dict[str, Any] = {"weight": linear.weight, "bias": linear.bias, "norm": kind, **masking}
    if norm is not None:
        eps = torch.finfo(widened(pair[:0]).dtype).eps if norm.eps is None else norm.eps
        given |= {"norm_weight": norm.weight, "norm_bias": getattr(norm, "bias", None), "eps": eps}
    return (
        (pair, pair_bias(pair, **given))
        if update is None
        else pair_update_bias(pair, update, **given)
    )


def _runs_as(module: nn.Module | None, kind: type[nn.Module]) -> bool:
    over_last_axis = len(getattr(module, "normalized_shape", [0])) == 1
    return isinstance(module, kind) and type(module).forward is kind.forward and over_last_axis


class PairBiasAttention(nn.Module):
    """Gated attention over `single` [B · M, N, width], biased by `pair` [B, N, N, pair_width].

    `norm` is the kind of every norm, `"layer_norm"` or `"rms_norm"`. `qk_norm` adds one over all
    heads of q and of k. It loads Boltz-1's state_dict, and with `single_norm=False` Boltz-2's.
    It does not add its residual.
    """

    def __init__(
        self,
        width: int,
        pair_width: int,
        heads: int,
        head_width: int | None = None,
        *,
        norm: str = "layer_norm",
        single_norm: bool = True,
        qk_norm: bool = False,
        eps: float = 1e-5,
        inf: float = 1e6,
    ) -> None:
        super().__init__()
        sizes = {"width": width, "pair_width": pair_width, "heads": heads, "head_width": head_width}
        for name, size in sizes.items():
            at_least(name, size, 1)
        one_of("norm", norm, NORMS)
        if head_width is None and width % heads:
            raise ArgumentError(f"heads is {heads}, but without head_width must divide {width}")
        inner = width if head_width is None else heads * head_width
        self.width, self.heads, self.inf = width, heads, inf
        self.norm_s = NORMS[norm](width, eps) if single_norm else nn.Identity()
        self.proj_q = nn.Linear(width, inner)
        self.proj_k, self.proj_v, self.proj_g = (nn.Linear(width, inner, False) for _ in range(3))
        self.norm_q, self.norm_k = (
            NORMS[norm](inner, eps) if qk_norm else nn.Identity() for _ in range(2)
        )
        self.proj_z = nn.ModuleList(
            [NORMS[norm](pair_width, eps), nn.Linear(pair_width, heads, False)]
        )
        self.proj_o = nn.Linear(inner, width, False)

    def project(self, pair: Tensor) -> Tensor:
        """The bias [B, heads, N, N], for many calls with `cached=True`."""
        return projected(pair, self.proj_z[0], self.proj_z[1])[1]

    def forward(
        self, single: Tensor, pair: Tensor, mask: Tensor | None = None, *, cached: bool = False
    ) -> Tensor:
        """`mask` is [B, N] or [B · M, N]. If `cached`, `pair` is a result of `project`."""
        shapes = Shapes()
        shapes.define("width", self.width, "the module")
        shapes.expect("single", single, "samples tokens width", FLOATS)
        a, bias = self.norm_s(single), pair if cached else self.project(pair)
        q, k, v = self.norm_q(self.proj_q(a)), self.norm_k(self.proj_k(a)), self.proj_v(a)
        gated = gated_attention(q, k, v, self.proj_g(a), bias, mask, self.heads, None, self.inf)
        return self.proj_o(gated)

"""Attention with pair bias, from its parameters or its modules."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opsreg import ops
from opsreg.compat.cuequivariance.triangle import like
from opsreg.errors import ArgumentError
from opsreg.nn.pair.attention import NORMS, gated_attention, projected
from opsreg.ops.expect import FLOATS, Shapes, one_of
from opsreg.ops.pair.norm import normalize, refuse_rms_biases


def attention_pair_bias(
    single_repr: Tensor,
    pair_repr: Tensor,
    mask: Tensor | None,
    num_heads: int,
    w_ln_a: Tensor | None,
    b_ln_a: Tensor | None,
    w_proj_q: Any = None,
    b_proj_q: Any = None,
    w_proj_k: Any = None,
    w_proj_v: Any = None,
    w_proj_g: Any = None,
    w_proj_o: Any = None,
    w_proj_z: Tensor | None = None,
    b_proj_o: Tensor | None = None,
    b_proj_z: Tensor | None = None,
    w_ln_z: Tensor | None = None,
    b_ln_z: Tensor | None = None,
    inf: float = 1e6,
    eps: float = 1e-5,
    attn_scale: float | None = None,
    return_z_proj: bool = False,
    is_cached_z_proj: bool = False,
    *,
    b_proj_k: Tensor | None = None,
    b_proj_v: Tensor | None = None,
    w_ln_q: Tensor | None = None,
    b_ln_q: Tensor | None = None,
    w_ln_k: Tensor | None = None,
    b_ln_k: Tensor | None = None,
    b_proj_g: Tensor | None = None,
    w_proj_qkv: Tensor | None = None,
    b_proj_qkv: Tensor | None = None,
    norm_kind: str = "layer_norm",
) -> tuple[Tensor, Tensor | None]:
    """The output [B · M, N, D], and if `return_z_proj` the unmasked bias [B, H, N, N].

    With `is_cached_z_proj`, `pair_repr` is that bias. The norms of q and k span all heads, and each
    runs only if it has a weight or a bias. `w_proj_qkv` [3HA, D] may stand for three weights.
    """
    one_of("norm_kind", norm_kind, NORMS)
    refuse_rms_biases(norm_kind, b_ln_a=b_ln_a, b_ln_z=b_ln_z, b_ln_q=b_ln_q, b_ln_k=b_ln_k)
    weights = {"q": w_proj_q, "k": w_proj_k, "v": w_proj_v, "g": w_proj_g}
    biases = {"q": b_proj_q, "k": b_proj_k, "v": b_proj_v, "g": b_proj_g}
    for name, own, whole in ("w", weights, w_proj_qkv), ("b", biases, b_proj_qkv):
        if whole is not None:
            if any(own[part] is not None for part in "qkv") or not len(whole) or len(whole) % 3:
                raise ArgumentError(
                    f"{name}_proj_qkv has {len(whole)} rows, but must have 3 equal parts, "
                    "and stand in place of those of q, k and v"
                )
            own.update(zip("qkv", whole.chunk(3), strict=True))
    for name in (name for name, x in (weights | {"o": w_proj_o}).items() if x is None):
        raise ArgumentError(f"w_proj_{name} is required")
    shapes = Shapes()
    shapes.define("heads", num_heads, "num_heads")
    shapes.expect("single_repr", single_repr, "samples tokens width", FLOATS)
    for name, weight in weights.items():
        shapes.expect(f"w_proj_{name}", weight, "inner width", FLOATS)
        shapes.expect(f"b_proj_{name}", biases[name], "inner", FLOATS)
    shapes.expect("w_proj_o", w_proj_o, "width inner", FLOATS)
    for name, x in {"w_ln_a": w_ln_a, "b_ln_a": b_ln_a, "b_proj_o": b_proj_o}.items():
        shapes.expect(name, x, "width", FLOATS)
    for name, x in {"w_ln_q": w_ln_q, "b_ln_q": b_ln_q, "w_ln_k": w_ln_k, "b_ln_k": b_ln_k}.items():
        shapes.expect(name, x, "inner", FLOATS)
    if is_cached_z_proj:
        shapes.expect("pair_repr", pair_repr, "batch heads tokens tokens", FLOATS)
        bias = pair_repr
    elif w_proj_z is None:
        raise ArgumentError("w_proj_z is required unless is_cached_z_proj=True")
    else:
        shapes.expect("pair_repr", pair_repr, "batch tokens tokens pair_width", FLOATS)
        shapes.expect("w_proj_z", w_proj_z, "heads pair_width", FLOATS)
        w_z, b_z = like(pair_repr, w_proj_z, b_proj_z)
        bias = ops.pair_bias(pair_repr, w_z, b_z, w_ln_z, b_ln_z, norm=norm_kind, eps=eps)

    a = normalize(single_repr, w_ln_a, b_ln_a, eps, norm_kind).to(single_repr.dtype)
    offsets = [weights["q"].new_zeros(shapes["inner"]) if b is None else b for b in biases.values()]
    stacked = like(a, torch.cat([*weights.values()]), torch.cat(offsets))
    q, k, v, g = F.linear(a, *stacked).chunk(4, dim=2)
    if w_ln_q is not None or b_ln_q is not None:
        q = normalize(q, w_ln_q, b_ln_q, eps, norm_kind).to(v.dtype)
    if w_ln_k is not None or b_ln_k is not None:
        k = normalize(k, w_ln_k, b_ln_k, eps, norm_kind).to(v.dtype)
    gated = gated_attention(q, k, v, g, bias, mask, num_heads, attn_scale, inf)
    return F.linear(gated, *like(gated, w_proj_o, b_proj_o)), bias if return_z_proj else None


_CACHED_AT = list(inspect.signature(attention_pair_bias).parameters).index("is_cached_z_proj") - 3


def attention_pair_bias_masked_cache(
    single_repr: Tensor, pair_repr: Tensor, mask: Tensor | None, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """`attention_pair_bias`. With `is_cached_z_proj`, the bias has its mask already."""
    is_cached = args[_CACHED_AT] if len(args) > _CACHED_AT else kwargs.get("is_cached_z_proj")
    mask = None if is_cached else mask
    return attention_pair_bias(single_repr, pair_repr, mask, *args, **kwargs)


def attention_pair_bias_packed(
    single_repr: Tensor,
    pair_repr: Tensor,
    mask: Tensor | None,
    num_heads: int,
    w_ln_a: Tensor | None,
    b_ln_a: Tensor | None,
    w_proj_qkv: Tensor,
    b_proj_qkv: Tensor | None,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """With q, k and v from one weight [3HA, D] and bias. The rest go on from `w_proj_g`."""
    rest: tuple[Any, ...] = (None,) * 4 + args if args else args
    return attention_pair_bias(
        single_repr, pair_repr, mask, num_heads, w_ln_a, b_ln_a, *rest,
        **kwargs, w_proj_qkv=w_proj_qkv, b_proj_qkv=b_proj_qkv,
    )  # fmt: skip


def attention_pair_bias_from_modules(
    single_repr: Tensor,
    pair_repr: Tensor | None,
    mask: Tensor | None,
    *,
    num_heads: int,
    single_norm: nn.Module | None,
    qkv_proj: nn.Module,
    gate_proj: nn.Module,
    out_proj: nn.Module,
    pair_norm: nn.Module | None = None,
    pair_proj: nn.Module | None = None,
    q_norm: nn.Module | None = None,
    k_norm: nn.Module | None = None,
    cached_pair_bias: Tensor | None = None,
    attn_scale: float | None = None,
    inf: float = 1e6,
) -> Tensor:
    """Each norm has its own kind and eps, and runs even without parameters. Only None skips one.

    `cached_pair_bias` is the handoff's, which has its mask, and stands in place of `pair_repr`.
    """
    if cached_pair_bias is not None:
        bias, mask = cached_pair_bias, None
    elif pair_repr is None or pair_proj is None:
        raise ArgumentError("pair_repr and pair_proj are required without cached_pair_bias")
    else:
        _, bias = projected(pair_repr, pair_norm, pair_proj)
    a = single_repr if single_norm is None else single_norm(single_repr)
    q, k, v = qkv_proj(a).chunk(3, dim=-1)
    q, k = (x if norm is None else norm(x).to(v.dtype) for x, norm in ((q, q_norm), (k, k_norm)))
    return out_proj(gated_attention(q, k, v, gate_proj(a), bias, mask, num_heads, attn_scale, inf))

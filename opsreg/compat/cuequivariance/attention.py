"""Attention with pair bias, from its parameters or its modules."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opsreg import ops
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
    w_proj_q: Tensor,
    b_proj_q: Tensor | None,
    w_proj_k: Tensor,
    w_proj_v: Tensor,
    w_proj_g: Tensor,
    w_proj_o: Tensor,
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
    norm_kind: str = "layer_norm",
) -> tuple[Tensor, Tensor | None]:
    """The output [B · M, N, D], and if `return_z_proj` the unmasked bias [B, H, N, N].

    With `is_cached_z_proj`, `pair_repr` is that bias. The norms of q and k span all heads, and each
    runs only if it has a weight or a bias.
    """
    one_of("norm_kind", norm_kind, NORMS)
    refuse_rms_biases(norm_kind, b_ln_a=b_ln_a, b_ln_z=b_ln_z, b_ln_q=b_ln_q, b_ln_k=b_ln_k)
    weights = {"q": w_proj_q, "k": w_proj_k, "v": w_proj_v, "g": w_proj_g}
    biases = {"q": b_proj_q, "k": b_proj_k, "v": b_proj_v, "g": b_proj_g}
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
        bias = ops.pair_bias(pair_repr, w_proj_z, b_proj_z, w_ln_z, b_ln_z, norm=norm_kind, eps=eps)

    a = normalize(single_repr, w_ln_a, b_ln_a, eps, norm_kind).to(single_repr.dtype)
    offsets = [w_proj_q.new_zeros(len(w_proj_q)) if b is None else b for b in biases.values()]
    q, k, v, g = F.linear(a, torch.cat([*weights.values()]), torch.cat(offsets)).chunk(4, dim=2)
    if w_ln_q is not None or b_ln_q is not None:
        q = normalize(q, w_ln_q, b_ln_q, eps, norm_kind).to(v.dtype)
    if w_ln_k is not None or b_ln_k is not None:
        k = normalize(k, w_ln_k, b_ln_k, eps, norm_kind).to(v.dtype)
    gated = gated_attention(q, k, v, g, bias, mask, num_heads, attn_scale, inf)
    return F.linear(gated, w_proj_o, b_proj_o), bias if return_z_proj else None


def attention_pair_bias_masked_cache(
    single_repr: Tensor, pair_repr: Tensor, mask: Tensor | None, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """`attention_pair_bias`, where `pair_repr` is a bias that has its mask. `mask` is not read."""
    if not kwargs.setdefault("is_cached_z_proj", True):
        raise ArgumentError("is_cached_z_proj is False, but pair_repr must be a masked cache")
    return attention_pair_bias(single_repr, pair_repr, None, *args, **kwargs)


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
    shapes = Shapes()
    shapes.expect("w_proj_qkv", w_proj_qkv, "rows width")
    shapes.expect("b_proj_qkv", b_proj_qkv, "rows")
    if shapes["rows"] % 3 or not shapes["rows"]:
        raise ArgumentError(f"w_proj_qkv has {shapes['rows']} rows, but must have 3 equal parts")
    w_q, w_k, w_v = w_proj_qkv.chunk(3)
    b_q, b_k, b_v = (None,) * 3 if b_proj_qkv is None else b_proj_qkv.chunk(3)
    return attention_pair_bias(
        single_repr, pair_repr, mask, num_heads, w_ln_a, b_ln_a, w_q, b_q, w_k, w_v,
        *args, **kwargs, b_proj_k=b_k, b_proj_v=b_v,
    )  # fmt: skip


def attention_pair_bias_from_modules(
    single_repr: Tensor,
    pair_repr: Tensor,
    mask: Tensor | None,
    num_heads: int,
    *,
    ln_a: nn.Module | None,
    proj_q: nn.Module,
    proj_k: nn.Module,
    proj_v: nn.Module,
    proj_g: nn.Module,
    proj_o: nn.Module,
    ln_z: nn.Module | None = None,
    proj_z: nn.Module | None = None,
    ln_q: nn.Module | None = None,
    ln_k: nn.Module | None = None,
    inf: float = 1e6,
    attn_scale: float | None = None,
    return_z_proj: bool = False,
    is_cached_z_proj: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Each norm has its own kind and eps, and runs even without parameters. Only None skips one."""
    if is_cached_z_proj:
        bias = pair_repr
    elif proj_z is None:
        raise ArgumentError("proj_z is required unless is_cached_z_proj=True")
    else:
        _, bias = projected(pair_repr, ln_z, proj_z)
    a = single_repr if ln_a is None else ln_a(single_repr)
    q, k = (p(a) if ln is None else ln(p(a)) for p, ln in ((proj_q, ln_q), (proj_k, ln_k)))
    gated = gated_attention(q, k, proj_v(a), proj_g(a), bias, mask, num_heads, attn_scale, inf)
    return proj_o(gated), bias if return_z_proj else None

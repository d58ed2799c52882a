"""The pair is [batch, queries, keys, width], and the weight [heads, width]."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsreg import targets
from opsreg.kernels.launch import ceil_div, packed, power_of_two
from opsreg.kernels.pair.bias.kernels import (
    fold_kernel,
    gather_gradients_kernel,
    grad_pair_kernel,
    project_kernel,
)
from opsreg.kernels.products import passes
from opsreg.kernels.tables import Config, Tunable
from opsreg.launching import launch
from opsreg.targets import Target

WIDEST, MOST_HEADS = 1024, 64
NORMS = (None, "rms_norm", "layer_norm")
_NARROW = 32
"""Under this width a norm's gradient nearly cancels, so it is made from float32 results."""


def _default(target: Target, bytes: int) -> Config:
    stages = 3 if bytes == 2 else 2
    return {"BLOCK_P": 64, "BLOCK_C": 128 // bytes, "num_warps": 4, "num_stages": stages}


def _worth_trying(c: Config, bytes: int) -> bool:
    per_thread = c["BLOCK_P"] * c["BLOCK_C"] // (32 * c["num_warps"])
    return 32 <= per_thread <= 64 and c["BLOCK_P"] >= 16 * c["num_warps"]


_SPACE: dict[str, tuple[int, ...]] = {"BLOCK_P": (64, 128), "BLOCK_C": (32, 64, 128)}
_SPACE |= {"num_warps": (4, 8), "num_stages": (2, 3, 4)}
_SEARCH = ("bytes",), _SPACE, _default, _worth_trying
_FORWARD = Tunable("pair_bias.forward", project_kernel, *_SEARCH)
_BACKWARD = Tunable("pair_bias.backward", grad_pair_kernel, *_SEARCH)
_BACKWARD_PROGRAMS = 792


class Saved(NamedTuple):
    updated: Tensor
    centered: Tensor
    standard: Tensor | None
    means: Tensor | None
    inverse_deviations: Tensor | None


def _constants(tunable: Tunable, folded: Tensor, weight: Tensor, norm: Any) -> dict[str, Any]:
    heads, width = map(int, weight.shape)
    c = tunable.choose(targets.of(folded.device), bytes=folded.element_size())
    return {
        "HEADS": heads,
        "WIDTH": width,
        "NORM": NORMS.index(norm),
        "PASSES": passes(folded, "tf32" if weight.element_size() == 2 else None),
        "BLOCK_H": power_of_two(heads, 16),
        "BLOCK_P": c["BLOCK_P"],
        "BLOCK_C": min(c["BLOCK_C"], power_of_two(width, 16)),
        "num_warps": c["num_warps"],
        "num_stages": c["num_stages"],
    }


def forward(
    pair: Tensor, update: Any, weight: Tensor, bias: Any, norm_weight: Any, norm_bias: Any,
    mask: Any, norm: str | None, eps: float, inf: float, dtype: torch.dtype, keep: bool,
) -> tuple[Tensor, Saved]:
    pair, (batch, queries, keys, _) = pair.contiguous(), pair.shape
    heads, width = map(int, weight.shape)
    # A float32 pair may pass float16's range before its norm, so it is multiplied as it is.
    working = pair.dtype if pair.dtype == weight.dtype else torch.float32
    folded, centered = (pair.new_empty(heads, width, dtype=working) for _ in range(2))
    offsets = pair.new_empty(heads, 2, dtype=torch.float32)
    launch(
        fold_kernel, (heads,), *map(packed, (weight, bias, norm_weight, norm_bias)),
        folded, centered, offsets, WIDTH=width, NORM=NORMS.index(norm), BLOCK=power_of_two(width),
    )
    c, area = _constants(_FORWARD, folded, weight, norm), queries * keys
    standard = means = inverse_deviations = None
    if keep and norm is not None:
        kind = torch.float32 if width < _NARROW else weight.dtype
        standard = pair.new_empty(batch * area, c["BLOCK_H"], dtype=kind)
        means, inverse_deviations = (offsets.new_empty(batch * area) for _ in range(2))
    updated = None if update is None else pair.new_empty(pair.shape)
    out = pair.new_empty(batch, heads, queries, keys, dtype=dtype)
    launch(
        project_kernel, (batch * ceil_div(area, c["BLOCK_P"]),),
        pair, packed(update), folded, offsets, packed(mask), updated, out, standard,
        means, inverse_deviations, area, keys, float(eps), float(inf),
        MASKS_KEYS=mask is not None and mask.ndim == 2, **c,
    )
    z = pair if updated is None else updated
    return out, Saved(z, centered, standard, means, inverse_deviations)


def backward(
    grad: Tensor, bypass: Tensor | None, saved: Saved, weight: Tensor, norm_weight: Any,
    norm_bias: Any, norm: str | None, needs_grad: tuple[str, ...],
) -> dict[str, Tensor]:
    """`bypass` is added to the pair's gradient."""
    pair, c = saved.updated, _constants(_BACKWARD, saved.centered, weight, norm)
    batch, area = pair.shape[0], pair.shape[1] * pair.shape[2]
    pixels, runs = batch * area, ceil_div(c["WIDTH"], c["BLOCK_C"])
    # That spares each element two steps, but float16 has not the range, nor float32 the digits.
    scaled = saved.centered.dtype == torch.bfloat16 and c["WIDTH"] >= _NARROW
    by_pixel = saved.centered.new_empty(pixels, c["BLOCK_H"])
    slopes = None if norm is None else pair.new_empty(pixels, dtype=torch.float32)
    launch(
        gather_gradients_kernel, (batch * ceil_div(area, 128),),
        grad.contiguous(), saved.standard, saved.inverse_deviations, by_pixel, slopes, area,
        HEADS=c["HEADS"], WIDTH=c["WIDTH"], SCALED=scaled, BLOCK_H=c["BLOCK_H"], BLOCK_P=128,
    )
    programs = _BACKWARD_PROGRAMS // runs
    if isinstance(pixels, int):
        programs = min(programs, ceil_div(pixels, c["BLOCK_P"]))
    grad_pair = pair.new_empty(pair.shape)
    partial = pair.new_empty(programs, *weight.shape, dtype=torch.float32)
    launch(
        grad_pair_kernel, (programs * runs,), pair, saved.centered, saved.means,
        saved.inverse_deviations, by_pixel, slopes, packed(bypass), grad_pair, partial, pixels,
        SCALED=scaled, STAGES=c["num_stages"], **c,
    )
    grad_folded = partial.sum(0)
    if scaled and norm == "layer_norm":
        grad_folded = grad_folded - grad_folded.mean(1, keepdim=True)
    grads = {"pair": grad_pair, "weight": grad_folded}
    if norm_weight is not None:
        grads |= {"weight": grad_folded * norm_weight, "norm_weight": (grad_folded * weight).sum(0)}
    if norm_bias is not None or "bias" in needs_grad:
        grads["bias"] = grad.sum((0, 2, 3), dtype=torch.float32)
    if norm_bias is not None:
        grads["weight"] = torch.addcmul(grads["weight"], grads["bias"][:, None], norm_bias)
        grads["norm_bias"] = (grads["bias"][:, None] * weight).sum(0)
    return grads

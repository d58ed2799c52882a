"""The triangle multiplicative update, with its two sides' projections stacked or apart."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opsreg import _torch
from opsreg.declare import op
from opsreg.errors import ArgumentError
from opsreg.kernels.pair.multiplication import launchers
from opsreg.kernels.pair.multiplication.hopper.launchers import HopperProblem
from opsreg.kernels.products import PASSES
from opsreg.ops.expect import FLOATS, KERNEL_FLOATS, Shapes, at_least, one_of
from opsreg.ops.pair import spellings
from opsreg.ops.pair.norm import normalize
from opsreg.ops.ranges import roomy
from opsreg.registry.requirements import Requirement, at_most, dtypes, gpu, multiple_of, on_hopper

_NORMS = ("norm_in_weight", "norm_in_bias", "norm_out_weight", "norm_out_bias")
_STACKED = ("p_in_weight", "g_in_weight", "p_in_bias", "g_in_bias")


@op("opsreg::triangle_multiplication", autocast="lower", keep_dtype=("x", "mask", *_NORMS))
def triangle_multiplication(
    x: Tensor,
    mask: Tensor | None = None,
    *,
    p_in_weight: Tensor,
    g_in_weight: Tensor,
    p_out_weight: Tensor,
    g_out_weight: Tensor,
    p_in_bias: Tensor | None = None,
    g_in_bias: Tensor | None = None,
    p_out_bias: Tensor | None = None,
    g_out_bias: Tensor | None = None,
    norm_in_weight: Tensor | None = None,
    norm_in_bias: Tensor | None = None,
    norm_out_weight: Tensor | None = None,
    norm_out_bias: Tensor | None = None,
    direction: str = "outgoing",
    eps: float = 1e-5,
    precision: str | None = None,
) -> Tensor:
    """σ(g_out(y)) · p_out(LN(t)), where y = LN(x) and [a, b] = mask · σ(g_in(y)) · p_in(y).

    In each channel t[i, j] is Σ a[i, k] · b[j, k] if `"outgoing"`, and Σ a[k, i] · b[k, j] if
    `"incoming"`. `x` is [..., N, N, Z] and `mask` [..., N, N]. With hidden width C, the input
    weights are [2C, Z], `p_out_weight` is [Z, C] and `g_out_weight` [Z, Z]. The result has their
    dtype, and is not masked. A Boolean mask hides what it covers, even NaN; any other is a factor.

    `precision` is the least of float32 products: `"tf32"`, `"tf32x3"` or `"ieee"`. By default it is
    TF32 if torch allows that, and otherwise TF32x3, for which the kernels use the finer BF16x6.
    """
    return _update(locals(), [("p_in", "g_in")])


@op("opsreg::triangle_multiplication_split", autocast="lower", keep_dtype=("x", "mask", *_NORMS))
def triangle_multiplication_split(
    x: Tensor,
    mask: Tensor | None = None,
    *,
    a_p_weight: Tensor,
    a_g_weight: Tensor,
    b_p_weight: Tensor,
    b_g_weight: Tensor,
    p_out_weight: Tensor,
    g_out_weight: Tensor,
    a_p_bias: Tensor | None = None,
    a_g_bias: Tensor | None = None,
    b_p_bias: Tensor | None = None,
    b_g_bias: Tensor | None = None,
    p_out_bias: Tensor | None = None,
    g_out_bias: Tensor | None = None,
    norm_in_weight: Tensor | None = None,
    norm_in_bias: Tensor | None = None,
    norm_out_weight: Tensor | None = None,
    norm_out_bias: Tensor | None = None,
    direction: str = "outgoing",
    eps: float = 1e-5,
    precision: str | None = None,
) -> Tensor:
    """`triangle_multiplication` with a projection and a gate, each [C, Z], for a and for b."""
    return _update(locals(), [("a_p", "a_g"), ("b_p", "b_g")])


def _update(given: Mapping[str, Any], sides: list[tuple[str, str]]) -> Tensor:
    """`sides` names the projection and the gate of a and of b, or of both at once."""
    x, mask, dtype = given["x"], given["mask"], given["p_out_weight"].dtype
    is_stricter = given["precision"] in ("tf32x3", "ieee") and x.is_cuda and _torch.tf32_enabled()
    # Torch has no switch for the precision of a single product.
    working = torch.float64 if is_stricter and dtype == torch.float32 else dtype

    def norm(name: str, y: Tensor) -> Tensor:
        weight, bias = given[f"{name}_weight"], given[f"{name}_bias"]
        return normalize(y, weight, bias, given["eps"]).to(working)

    def linear(name: str, y: Tensor) -> Tensor:
        weight, bias = given[f"{name}_weight"], given[f"{name}_bias"]
        return F.linear(y, weight.to(working), None if bias is None else bias.to(working))

    y = norm("norm_in", x)
    ab = torch.cat([linear(p, y) * linear(g, y).sigmoid() for p, g in sides], dim=-1)
    if mask is not None:
        factor = mask[..., None]
        ab = ab.where(factor, 0) if mask.dtype == torch.bool else (ab * factor).to(working)
    a, b = roomy(ab).chunk(2, dim=-1)
    t = spellings.product(a, b, given["direction"])
    out = linear("g_out", y).sigmoid() * linear("p_out", norm("norm_out", t))
    return out.to(dtype).contiguous()


def _halves(name: str) -> list[str]:
    return [f"{side}_{name.replace('_in', '')}" for side in "ab"]


def stacked(split: Mapping[str, Any]) -> dict[str, Any]:
    """The same arguments, with a's parameters stacked on b's."""
    arguments = dict(split)
    for name in _STACKED:
        a, b = (arguments.pop(half, None) for half in _halves(name))
        given = b if a is None else a
        parts = [torch.zeros_like(given) if x is None else x for x in (a, b) if given is not None]
        arguments[name] = torch.cat(parts) if parts else None
    return arguments


@triangle_multiplication.fake
@triangle_multiplication_split.fake
def _(x: Tensor, mask: Tensor | None, p_out_weight: Tensor, **rest: Any) -> Tensor:
    one_of("direction", rest["direction"], ("outgoing", "incoming"))
    one_of("precision", rest["precision"], (None, *PASSES))
    at_least("eps", rest["eps"], 0)
    leading = " ".join(f"batch{axis}" for axis in range(x.ndim - 3))
    shapes = Shapes()
    shapes.expect("x", x, f"{leading} tokens tokens width", FLOATS)
    if mask is not None and mask.ndim != x.ndim - 1:
        came = f"mask has shape {list(mask.shape)} and x {list(x.shape)}"
        raise ArgumentError(f"{came}, but mask must have all of x's axes except the last")
    shapes.expect("mask", mask, f"{leading} tokens tokens")
    shapes.expect("p_out_weight", p_out_weight, "width hidden", FLOATS)
    at_least("the width of x", shapes["width"], 1)
    at_least("the hidden width of p_out_weight", shapes["hidden"], 1)
    if mask is not None and mask.is_complex():
        raise ArgumentError("mask is complex, but must be Boolean or real")
    shapes.define("sides", 2 * shapes["hidden"], "twice the hidden width of p_out_weight")
    rows = {"p_in": "sides", "g_in": "sides", "p_out": "width", "g_out": "width"}
    for layer, axis in (rows | dict.fromkeys(("a_p", "a_g", "b_p", "b_g"), "hidden")).items():
        shapes.expect(
            f"{layer}_weight", rest.get(f"{layer}_weight"), f"{axis} width", "p_out_weight"
        )
        shapes.expect(f"{layer}_bias", rest.get(f"{layer}_bias"), axis, "p_out_weight")
    for name in _NORMS:
        shapes.expect(name, rest[name], "width" if "_in_" in name else "hidden", FLOATS)
    return p_out_weight.new_empty(x.shape)


def _add_routes(name: str, kind: type[launchers.Problem], requires: list[Requirement]) -> None:
    def forward(needs_grad: tuple[str, ...], **arguments: Any) -> tuple[Tensor, Tensor]:
        return launchers.forward(kind.of(**arguments), needs_grad)

    def backward(grad: Tensor, t: Tensor, needs_grad: tuple[str, ...], **kept: Any) -> Any:
        return launchers.backward(kind.of(**kept), grad, t, needs_grad)

    def split_forward(needs_grad: tuple[str, ...], **arguments: Any) -> tuple[Tensor, Tensor]:
        return forward(needs_grad, **stacked(arguments))

    def split_backward(grad: Tensor, needs_grad: tuple[str, ...], **kept: Any) -> Any:
        grads = backward(grad, needs_grad=needs_grad, **stacked(kept))
        for both in (both for both in _STACKED if grads[both] is not None):
            grads.update(zip(_halves(both), grads[both].chunk(2), strict=True))
        return grads

    same: Any = {"requires": requires, "saves": ["t"], "replay": True}
    triangle_multiplication.kernel(name, backward=backward, **same)(forward)
    triangle_multiplication_split.kernel(name, backward=split_backward, **same)(split_forward)


_TRITON = [
    gpu(),
    dtypes(*KERNEL_FLOATS),
    at_most("p_out_weight", 0, launchers.WIDEST),
    at_most("p_out_weight", 1, launchers.WIDEST),
    # A narrower norm is so ill-conditioned that two orders of rounding break the accuracy rule.
    Requirement(
        lambda call: min(call["p_out_weight"].shape) >= 8, "it needs both widths to be at least 8"
    ),
]
_WHOLE_TILES = [multiple_of("p_out_weight", axis, 64) for axis in (0, 1)]
_IN_REGISTERS = [at_most("p_out_weight", axis, 384) for axis in (0, 1)]
_HOPPER = on_hopper("p_out_weight", *_TRITON, *_WHOLE_TILES, *_IN_REGISTERS)
_add_routes("triton", launchers.Problem, _TRITON)
_add_routes("hopper", HopperProblem, [_HOPPER])

triangle_multiplication.spelling(spellings.by_einsum)
for _keeps in (False, True):
    triangle_multiplication.spelling(partial(spellings.by_matmul, _keeps))
    triangle_multiplication_split.spelling(partial(spellings.split_by_matmul, _keeps))


def _sample(
    make: Any, pixels: tuple[int, ...], width: int, hidden: int, *,
    split: bool = False, affine: bool = True, **options: Any,
) -> dict[str, Any]:  # fmt: skip
    inputs = ("a_p", "a_g", "b_p", "b_g") if split else ("p_in", "g_in")
    layers = dict.fromkeys(inputs, (hidden if split else 2 * hidden, width))
    layers |= {"p_out": (width, hidden), "g_out": (width, width)}
    given = {
        f"{name}_weight": make(*shape, scale=shape[1] ** -0.5) for name, shape in layers.items()
    }
    if affine:
        given |= {f"{name}_bias": make(shape[0]) for name, shape in layers.items()}
        given |= {name: make(width if "_in_" in name else hidden) for name in _NORMS}
    return {"x": make(*pixels, width), **given, **options}


def _samples(make: Any, *, split: bool) -> Iterator[Any]:
    yield _sample(make, (1, 11, 11), 24, 20, split=split, mask=make(1, 11, 11).abs() + 0.5)
    holes = make.randint(0, 4, (2, 9, 9)) > 0
    yield _sample(make, (2, 9, 9), 8, 16, split=split, mask=holes, direction="incoming", eps=1e-3)
    yield _sample(make, (2, 3, 3), 64, 64, split=split, mask=make.randint(0, 4, (2, 3, 3)) > 0)


@triangle_multiplication.samples
def _(make: Any) -> Iterator[Any]:
    yield from _samples(make, split=False)
    yield _sample(make, (17, 17), 136, 130, affine=False, precision="ieee")
    yield _sample(make, (1, 2, 1, 1), 32, 40, affine=False, x=make(1, 2, 1, 1, 32).float() + 30)
    yield _sample(make, (2, 0, 0), 8, 8)


triangle_multiplication_split.samples(lambda make: _samples(make, split=True))


@triangle_multiplication.workloads
def _(make: Any) -> Iterator[Any]:
    for n, width, hidden in ((400, 128, 128), (800, 128, 128), (450, 384, 256)):
        norms = {name: make(width if "_in_" in name else hidden) for name in _NORMS}
        mask = make(1, n, n).detach().sign().clamp(min=0)
        yield _sample(make, (1, n, n), width, hidden, affine=False, mask=mask, **norms)


@triangle_multiplication.flops
@triangle_multiplication_split.flops
def _(x: Tensor, p_out_weight: Tensor, **_: Any) -> float:
    width, hidden = p_out_weight.shape
    return 2 * math.prod(x.shape[:-1]) * (5 * width * hidden + width**2 + x.shape[-2] * hidden)

"""The grouped product and the experts in FP8, with DeepSeek's block scales."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opsreg.declare import op
from opsreg.kernels.launch import ceil_div
from opsreg.kernels.moe import experts as kernel
from opsreg.kernels.moe.hopper.launchers import HopperProducts
from opsreg.kernels.moe.launchers import Products
from opsreg.kernels.moe.product import Factors
from opsreg.kernels.moe.scales import BLOCK, LEAST_SCALE, quantize
from opsreg.ops.expect import FLOATS, INTEGERS, KERNEL_FLOATS, Shapes, fits_int32, one_of
from opsreg.ops.fp8 import FLOATS_OR_FP8, FP8, LARGEST, to_fp8
from opsreg.ops.moe import experts
from opsreg.ops.moe.grouped_mm import grouped_mm
from opsreg.ops.moe.permutation import moe_permute, moe_unpermute
from opsreg.registry.pins import is_pinned
from opsreg.registry.requirements import Requirement, dtypes, gpu, on_hopper

_SCALES = torch.float32, torch.float64


@op("opsreg::quantize_fp8", keep_dtype=("x",))
def quantize_fp8(x: Tensor, *, block_rows: int = 1) -> tuple[Tensor, Tensor]:
    """`x` [..., M, K] in `float8_e4m3fn`, and a float32 scale for each block of it.

    A block is `block_rows` by 128: 1 for activations, and 128 for weights. Its scale is its largest
    magnitude times 1 / 448, but at least 2^-100. Each element is divided by that in float32, and
    rounded to the nearest. The scales are [..., ⌈M / block_rows⌉, ⌈K / 128⌉]. Those of activations
    are stored by columns, which the product reads fastest.
    """
    padded = F.pad(
        x.detach().float().abs(), (0, -x.shape[-1] % BLOCK, 0, -x.shape[-2] % block_rows)
    )
    blocks = padded.unflatten(-1, (ceil_div(x.shape[-1], BLOCK), BLOCK)).amax(-1)
    largest = blocks.unflatten(-2, (ceil_div(x.shape[-2], block_rows), block_rows)).amax(-2)
    scales = _stored((largest * (1 / LARGEST)).clamp(min=LEAST_SCALE), block_rows)
    return to_fp8(x.detach().float() / _spread(scales, x, block_rows)).contiguous(), scales


def _stored(scales: Tensor, block_rows: int) -> Tensor:
    if block_rows > 1:
        return scales.contiguous()
    return scales.mT.clone(memory_format=torch.contiguous_format).mT


def _spread(scales: Tensor, x: Tensor, block_rows: int) -> Tensor:
    """The scale of each element of `x`."""
    row, column = (torch.arange(size, device=x.device) for size in x.shape[-2:])
    return scales[..., row[:, None] // block_rows, column // BLOCK]


@quantize_fp8.fake
def _(x: Tensor, block_rows: int) -> tuple[Tensor, Tensor]:
    one_of("block_rows", block_rows, (1, BLOCK))
    Shapes().expect("x", x, "rows columns ...", FLOATS)
    blocks = *x.shape[:-2], ceil_div(x.shape[-2], block_rows), ceil_div(x.shape[-1], BLOCK)
    return x.new_empty(x.shape, dtype=FP8), _stored(x.new_empty(blocks).float(), block_rows)


_BY_ROWS = Requirement(
    lambda call: len(call["x"].shape) == 2 and call["block_rows"] == 1,
    "it takes only the rows of one matrix",
)
quantize_fp8.kernel(
    "triton", requires=[gpu("sm89"), dtypes(*KERNEL_FLOATS), _BY_ROWS], replay=True
)(lambda x, block_rows: quantize(x))


@quantize_fp8.samples
def _(make: Any) -> Iterator[Any]:
    yield make(37, 300)
    yield make(3, 128) * make.integers(0, 1, 900)[:, None]
    yield {"x": make(2, 130, 140), "block_rows": BLOCK}
    yield make(0, 8)


@op("opsreg::grouped_mm_fp8", keep_dtype=("a_scales", "b_scales"))
def grouped_mm_fp8(
    a: Tensor,
    a_scales: Tensor,
    b: Tensor,
    b_scales: Tensor,
    offs: Tensor,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """`grouped_mm` of `a` [M, K] and `b` [E, K, N], both `float8_e4m3fn`, each times its scales.

    `a_scales` is [M, ⌈K / 128⌉] and `b_scales` [E, ⌈K / 128⌉, ⌈N / 128⌉], as `quantize_fp8` gives
    them. The sums are float32, and only the result is rounded. Weights [E, N, K] and their scales
    are passed as `.mT`, which is also the fastest layout.
    """
    left = a.to(a_scales.dtype) * _spread(a_scales, a, 1)
    right = b.to(left.dtype) * _spread(b_scales.to(left.dtype), b, BLOCK)
    return grouped_mm(left, right, offs).to(out_dtype)


def _expect_scales(shapes: Shapes, name: str, scales: Tensor, layout: str, *divided: str) -> None:
    for axis in divided:
        shapes.define(f"{axis}_blocks", ceil_div(shapes[axis], BLOCK), f"{axis} / {BLOCK}")
    shapes.expect(name, scales, layout, _SCALES)


@grouped_mm_fp8.fake
def _(
    a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, offs: Tensor, out_dtype: torch.dtype
) -> Tensor:
    one_of("out_dtype", out_dtype, FLOATS)
    shapes = Shapes()
    shapes.expect("a", a, "M K", [FP8])
    shapes.expect("b", b, "groups K N", "a")
    shapes.expect("offs", offs, "groups", INTEGERS)
    _expect_scales(shapes, "a_scales", a_scales, "M K_blocks", "K")
    _expect_scales(shapes, "b_scales", b_scales, "groups K_blocks N_blocks", "N")
    fits_int32("the axis that offs divides", shapes["M"])
    return a.new_empty(shapes["M"], shapes["N"], dtype=out_dtype)


@grouped_mm_fp8.ends
def _(a: Tensor, **_: Any) -> dict[str, tuple[Any, str]]:
    return {"offs": (a.shape[0], "the rows of a")}


def _product(
    products: Products, a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, offs: Tensor,
    out_dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    return products.product(Factors(a, b, offs, a_scales, b_scales, out_dtype))[0]


# Within a block the matrix unit keeps 14 bits of a sum, which only 16-bit results can bear.
_NARROW = Requirement(lambda call: call["out_dtype"].itemsize == 2, "it needs out_dtype in 16 bits")
grouped_mm_fp8.kernel("triton", requires=[gpu(), *FLOATS_OR_FP8, _NARROW], replay=True)(
    lambda **given: _product(Products(), **given)
)
grouped_mm_fp8.kernel("hopper", requires=[on_hopper("a", *FLOATS_OR_FP8, _NARROW)], replay=True)(
    lambda **given: _product(HopperProducts(is_pinned(grouped_mm_fp8.name)), **given)
)


def _rounded(make: Any, shape: tuple[int, ...], block_rows: int) -> tuple[Tensor, Tensor]:
    """Values in FP8, and scales that differ, with which a row's norm is about 1."""
    blocks = *shape[:-2], ceil_div(shape[-2], block_rows), ceil_div(shape[-1], BLOCK)
    scales = (0.5 + make(*blocks).float().abs()) * shape[-1] ** -0.5 / 100
    return to_fp8(make(*shape, scale=100)).detach(), scales.detach()


def _product_sample(make: Any, rows: int, offs: Tensor, k: int, n: int) -> dict[str, Any]:
    a, a_scales = _rounded(make, (rows, k), 1)
    b, b_scales = (x.mT for x in _rounded(make, (len(offs), n, k), BLOCK))
    given = {"a": a, "a_scales": a_scales, "b": b, "b_scales": b_scales, "offs": offs}
    return given | {"out_dtype": torch.float16}


@grouped_mm_fp8.samples
def _(make: Any) -> Iterator[Any]:
    yield _product_sample(make, 17, make.offsets(5, 0, 9, 0)[1:].int(), 144, 136)
    large = _product_sample(make, 210, make.offsets(140, 1, 66)[1:], 272, 392)
    yield large | {"a_scales": _stored(large["a_scales"], 1)}
    yield _product_sample(make, 9, make.offsets(2, 7)[1:], 25, 50)
    yield _product_sample(make, 0, make.integers(0, 0), 16, 8)


@grouped_mm_fp8.workloads
def _(make: Any) -> Iterator[Any]:
    for groups, most, k, n in ((8, 1500, 4096, 4096), (64, 9, 2048, 1408)):
        offs = make.random_offsets(groups, most)[1:].int()
        yield _product_sample(make, int(offs[-1]), offs, k, n)


@grouped_mm_fp8.flops
def _(a: Tensor, b: Tensor, **_: Any) -> float:
    return 2 * a.numel() * b.shape[2]


@op(
    "opsreg::moe_experts_fp8",
    autocast="lower",
    keep_dtype=("weights", "gate_up_scales", "down_scales"),
)
def moe_experts_fp8(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    gate_up_scales: Tensor,
    down: Tensor,
    down_scales: Tensor,
    *,
    activation: str = "silu",
) -> Tensor:
    """`moe_experts` with `gate_up` and `down` in `float8_e4m3fn`, and a scale for each 128 by 128.

    The rows that enter each of the two products are rounded by `quantize_fp8`. So no gradient
    reaches `x`.
    """
    copies, rows, offs = moe_permute(x, indices, gate_up.shape[0])

    def linear(y: Tensor, matrices: Tensor, scales: Tensor) -> Tensor:
        return grouped_mm_fp8(*quantize_fp8(y), matrices.mT, scales.mT, offs, out_dtype=x.dtype)

    gate, up = linear(copies, gate_up, gate_up_scales).chunk(2, dim=1)
    parts = linear(experts.ACTIVATIONS[activation](gate) * up, down, down_scales)
    return moe_unpermute(parts, rows, weights)


@moe_experts_fp8.fake
def _(x: Tensor, gate_up_scales: Tensor, down_scales: Tensor, **rest: Any) -> Tensor:
    shapes = experts.expect_layer(x, dtype=[FP8], **rest)
    layout = "experts sides_blocks width_blocks"
    _expect_scales(shapes, "gate_up_scales", gate_up_scales, layout, "sides", "width")
    _expect_scales(shapes, "down_scales", down_scales, "experts width_blocks inner_blocks", "inner")
    return x.new_empty(x.shape)


_IN_16_BITS = Requirement(lambda call: call["x"].dtype.itemsize == 2, "it needs x in 16 bits")
moe_experts_fp8.kernel("triton", requires=[gpu(), *FLOATS_OR_FP8, _IN_16_BITS], replay=True)(
    lambda **given: kernel.forward(Products(), **given)[0]
)
moe_experts_fp8.kernel("hopper", requires=[on_hopper("x", *FLOATS_OR_FP8)], replay=True)(
    lambda **given: kernel.forward(HopperProducts(is_pinned(moe_experts_fp8.name)), **given)[0]
)


def _layer(make: Any, indices: Tensor, count: int, width: int, inner: int) -> dict[str, Any]:
    given = {"x": make(len(indices), width), "indices": indices}
    for name, shape in (("gate_up", (2 * inner, width)), ("down", (width, inner))):
        given[name], given[f"{name}_scales"] = _rounded(make, (count, *shape), BLOCK)
    return given | {"weights": make(*indices.shape).float()}


@moe_experts_fp8.samples
def _(make: Any) -> Iterator[Any]:
    yield _layer(make, make.randint(-1, 4, (9, 3)), 3, 144, 128)
    yield _layer(make, make.randint(0, 2, (70, 2)).int(), 2, 72, 80) | {"activation": "gelu_tanh"}
    yield _layer(make, make.randint(0, 2, (0, 2)), 2, 16, 16)


@moe_experts_fp8.workloads
def _(make: Any) -> Iterator[Any]:
    for tokens in (40, 3000):
        yield _layer(make, make.randint(0, 64, (tokens, 6)), 64, 2048, 1408)


moe_experts_fp8.flops(experts.flops)
_BY_EXPERT = dict.fromkeys(("gate_up", "gate_up_scales", "down", "down_scales"), 0)
moe_experts_fp8.shard("experts", _BY_EXPERT, outputs="sum", local=experts.own_indices)
moe_experts_fp8.shard("tokens", {"x": 0, "indices": 0, "weights": 0}, outputs=0)

"""The UVQK stage: from a layer's input to its gate, queries, keys and values."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opsreg.declare import op
from opsreg.kernels.hstu import uvqk as kernel
from opsreg.kernels.hstu.norm import WIDEST
from opsreg.ops.expect import FLOATS, KERNEL_FLOATS, Shapes, at_least
from opsreg.ops.hstu.norm import float32_norm, layer_norm, torch_norm
from opsreg.registry.requirements import at_most, dtypes, gpu, pays_in_compiled_training_with


@op("opsreg::hstu_uvqk", autocast="lower", keep_dtype=("norm_weight", "norm_bias"))
def hstu_uvqk(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    *,
    heads: int,
    qk_width: int,
    v_width: int,
    eps: float = 1e-6,
    silu_all: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Splits LN(x) @ weight + bias into the columns u, v, q, k, and returns silu(u), q, k, v.

    With H heads of widths A and V, `x` is [T, D] and `weight` [D, 2H(V + A)]. u is [T, HV], q and k
    are [T, H, A], and v is [T, H, V]. `silu_all` applies SiLU to q, k and v too.
    """
    normed = layer_norm(x, norm_weight, norm_bias, eps)
    return _project(normed, weight, bias, heads, qk_width, v_width, silu_all)


def _project(
    normed: Tensor, weight: Tensor, bias: Tensor | None,
    heads: int, qk_width: int, v_width: int, silu_all: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    z = F.linear(normed, weight.T, bias)
    if silu_all:
        z = F.silu(z)
    u, v, q, k = z.split([heads * v_width] * 2 + [heads * qk_width] * 2, dim=1)
    q, k, v = (part.unflatten(1, (heads, -1)) for part in (q, k, v))
    return u if silu_all else F.silu(u), q, k, v


def _with_norm(
    norm: Any, /, x: Tensor, norm_weight: Any, norm_bias: Any, eps: float, **rest: Any
) -> tuple[Tensor, ...]:
    return _project(norm(x, norm_weight, norm_bias, eps), **rest)


hstu_uvqk.spelling(partial(_with_norm, torch_norm))
hstu_uvqk.spelling(partial(_with_norm, float32_norm))


@hstu_uvqk.fake
def _(
    x: Tensor, weight: Tensor, heads: int, qk_width: int, v_width: int, silu_all: bool, **rest: Any
) -> tuple[Tensor, ...]:
    for name, size in (("heads", heads), ("qk_width", qk_width), ("v_width", v_width)):
        at_least(name, size, 1)
    at_least("eps", rest["eps"], 0)
    shapes = Shapes()
    shapes.define("columns", 2 * heads * (v_width + qk_width), "heads, qk_width and v_width")
    shapes.expect("x", x, "tokens width", FLOATS)
    shapes.expect("weight", weight, "width columns", "x")
    shapes.expect("bias", rest["bias"], "columns", "x")
    shapes.expect("norm_weight", rest["norm_weight"], "width", FLOATS)
    shapes.expect("norm_bias", rest["norm_bias"], "width", FLOATS)
    at_least("the width of x", shapes["width"], 1)
    z = x.new_empty(shapes["tokens"], shapes["columns"])
    u, q, k, v = kernel.split(z, heads, qk_width, v_width)
    return u if silu_all else u.new_empty(u.shape), q, k, v


hstu_uvqk.kernel(
    "triton",
    requires=[
        gpu(),
        dtypes(*KERNEL_FLOATS),
        at_most("x", 1, WIDEST),
        pays_in_compiled_training_with("silu_all"),
    ],
    backward=kernel.backward,
    saves=["z"],
    replay=True,
)(kernel.forward)


@hstu_uvqk.samples
def _(make: Any) -> Iterator[Any]:
    def sample(rows: int, width: int, h: int, a: int, v: int, affine: bool) -> dict[str, Any]:
        columns = 2 * h * (a + v)
        given = {"x": make(rows, width), "weight": make(width, columns, scale=width**-0.5)}
        if affine:
            given |= {"bias": make(columns), "norm_weight": make(width), "norm_bias": make(width)}
        return {**given, "heads": h, "qk_width": a, "v_width": v}

    yield sample(37, 50, 3, 5, 7, affine=True)
    yield sample(9, 600, 2, 272, 24, affine=False) | {"silu_all": True, "eps": 1e-3}
    yield sample(0, 8, 1, 8, 8, affine=True)


@hstu_uvqk.workloads
def _(make: Any) -> Iterator[Any]:
    for width in (256, 512, 1024):
        given = {
            "x": make(2**25 // width, width),
            "weight": make(width, 4 * width, scale=width**-0.5),
        }
        given |= {"bias": make(4 * width), "norm_weight": make(width), "norm_bias": make(width)}
        yield given | {"heads": 4, "qk_width": width // 4, "v_width": width // 4, "silu_all": True}


def _own_columns(
    rank: int, ranks: int, heads: int, qk_width: int, v_width: int, **given: Any
) -> dict[str, Tensor]:
    """`heads` is the rank's count. Its columns lie apart, in each of u, v, q and k."""
    sizes = [ranks * heads * width for width in (v_width, v_width, qk_width, qk_width)]
    return {
        name: torch.cat([part.chunk(ranks, -1)[rank] for part in x.split(sizes, -1)], -1)
        for name in ("weight", "bias")
        if (x := given[name]) is not None
    }


hstu_uvqk.shard("heads", {}, count="heads", outputs=1, local=_own_columns)
hstu_uvqk.shard("tokens", {"x": 0}, outputs=0)

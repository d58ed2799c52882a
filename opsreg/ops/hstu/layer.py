"""A whole HSTU layer as one op, whose kernels can fuse across the three stages."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from opsreg.declare import op
from opsreg.kernels.hstu import layer as kernel
from opsreg.kernels.hstu import norm
from opsreg.kernels.hstu.attention import tiles
from opsreg.kernels.hstu.attention.problem import Problem
from opsreg.kernels.hstu.hopper.stages import HopperStages
from opsreg.kernels.hstu.layer import Layer, Stages
from opsreg.ops.expect import FLOATS, KERNEL_FLOATS, Shapes, at_least, one_of, rate
from opsreg.ops.hstu.attention import (
    TABLES,
    check_sequences,
    count_bounds,
    fits_hopper,
    hstu_attention,
)
from opsreg.ops.hstu.output import CONCATENATIONS, gated_parts, hstu_output
from opsreg.ops.hstu.uvqk import hstu_uvqk
from opsreg.registry import pins
from opsreg.registry.entry import Bound
from opsreg.registry.requirements import Requirement, at_most, atomic_gradients, dtypes, gpu

_NORMS = ("input_norm_weight", "input_norm_bias", "output_norm_weight", "output_norm_bias")


@op(
    "opsreg::hstu_attention_layer",
    autocast="lower",
    keep_dtype=(*_NORMS, *TABLES),
    jagged={"offsets": ("x", "timestamps", "query_timestamps")},
    dropout="dropout",
)
def hstu_attention_layer(
    x: Tensor,
    offsets: Tensor,
    uvqk_weight: Tensor,
    output_weight: Tensor,
    *,
    uvqk_bias: Tensor | None = None,
    output_bias: Tensor | None = None,
    input_norm_weight: Tensor | None = None,
    input_norm_bias: Tensor | None = None,
    output_norm_weight: Tensor | None = None,
    output_norm_bias: Tensor | None = None,
    position_bias: Tensor | None = None,
    time_bias: Tensor | None = None,
    heads: int,
    qk_width: int,
    v_width: int,
    max_len: int,
    alpha: float = 1.0,
    divisor: int = 1,
    eps: float = 1e-6,
    silu_all: bool = False,
    group_norm: bool = False,
    concat_u: bool = False,
    concat_attention: str | None = None,
    dropout: float = 0.0,
    recompute: bool = True,
    num_targets: Tensor | None = None,
    context: int = 0,
    context_lengths: Tensor | None = None,
    window: int = 0,
    target_group: int | None = None,
    timestamps: Tensor | None = None,
    query_timestamps: Tensor | None = None,
) -> Tensor:
    """`hstu_uvqk`, `hstu_attention`, then `hstu_output` onto `x` [T, D], with their arguments.

    `dropout` is the output stage's, and `group_norm` normalises each head apart. With `recompute`
    the kernel keeps only x and the attention for its backward, and projects again. That changes no
    result.
    """
    options = Layer(**locals()).attention_options
    u, q, k, v = hstu_uvqk(
        x, uvqk_weight, uvqk_bias, input_norm_weight, input_norm_bias,
        heads=heads, qk_width=qk_width, v_width=v_width, eps=eps, silu_all=silu_all,
    )  # fmt: skip
    return hstu_output(
        hstu_attention(q, k, v, **options).flatten(1), u, x, output_weight, output_bias,
        output_norm_weight, output_norm_bias, eps=eps, norm_groups=heads if group_norm else None,
        concat_u=concat_u, concat_attention=concat_attention, dropout=dropout,
    )  # fmt: skip


@hstu_attention_layer.fake
def _(**arguments: Any) -> Tensor:
    layer, shapes = Layer(**arguments), Shapes()
    for name in ("heads", "qk_width", "v_width"):
        at_least(name, arguments[name], 1)
    at_least("eps", layer.eps, 0)
    rate("dropout", layer.dropout)
    one_of("concat_attention", layer.concat_attention, CONCATENATIONS)
    hv, parts = layer.heads * layer.v_width, gated_parts(layer.concat_u, layer.concat_attention)
    shapes.define("columns", 2 * (hv + layer.heads * layer.qk_width), "heads, qk_width and v_width")
    shapes.define("gated", parts * hv, "heads, v_width, concat_u and concat_attention")
    shapes.define(
        "scales", layer.heads if layer.group_norm else hv, "heads, v_width and group_norm"
    )
    shapes.expect("x", layer.x, "tokens width", FLOATS)
    at_least("the width of x", shapes["width"], 1)
    shapes.expect("uvqk_weight", layer.uvqk_weight, "width columns", "x")
    shapes.expect("uvqk_bias", layer.uvqk_bias, "columns", "x")
    shapes.expect("output_weight", layer.output_weight, "gated width", "x")
    shapes.expect("output_bias", layer.output_bias, "width", "x")
    for name, axis in zip(_NORMS, ("width", "width", "scales", "scales"), strict=True):
        shapes.expect(name, arguments[name], axis, FLOATS)
    check_sequences(_attention_of(layer), shapes)
    return layer.x.new_empty(layer.x.shape)


@hstu_attention_layer.bounds
def _(**arguments: Any) -> Iterator[Bound]:
    return count_bounds(_attention_of(Layer(**arguments)))


def _attention_of(layer: Layer) -> Problem:
    """With x standing in for q, k and v, which the checks of sequences do not read."""
    x = layer.x
    return Problem(q=x, k=x, v=x, scale=None, full_tail=0, **layer.attention_options)


def _as_shipped(own: str) -> Requirement:
    """The layer's kernel `own` stands for attention's of that name, and the others' 'triton'."""

    def redirected() -> Iterator[str]:
        for stage in (hstu_uvqk, hstu_attention, hstu_output):
            if pinned := pins.route_of(stage.name, pins.current()):
                fits = pinned == own or (pinned == "triton" and stage is not hstu_attention)
            else:
                fits = stage.routes[0] in ("hopper", "triton")
            if not fits:
                yield stage.name

    return Requirement(
        lambda call: not any(redirected()),
        lambda call: f"{next(redirected())} is pinned elsewhere or has a kernel ahead of ours",
        "leave that op unpinned, or let each stage take its own route",
    )


_NARROW_HEADS = Requirement(
    lambda call: (
        (call["qk_width"] <= tiles.WIDEST)
        & (call["v_width"] <= tiles.WIDEST)
        & (call["heads"] * call["v_width"] <= norm.WIDEST)
    ),
    f"it needs head widths of at most {tiles.WIDEST}, and {norm.WIDEST} value columns in all",
    "use narrower heads; until then each stage takes its own route",
)

_FITTING = [at_most("x", 1, norm.WIDEST), _NARROW_HEADS]
_FITTING_BIAS = [at_most("time_bias", 0, tiles.MOST_BUCKETS), atomic_gradients(*TABLES)]
_TRITON = [gpu(), dtypes(*KERNEL_FLOATS), *_FITTING, *_FITTING_BIAS, _as_shipped("triton")]
_HOPPER = fits_hopper(
    lambda c: (c["qk_width"], c["v_width"]), "x", *_FITTING, _as_shipped("hopper")
)


def _backward(
    grad: Tensor, attention: Tensor, seed: Tensor | None, z: Any, activated: Any,
    pinned: bool | None, needs_grad: tuple[str, ...], **arguments: Any,
) -> dict[str, Any]:  # fmt: skip
    """`pinned` is None on the route 'triton'. The backward may run outside the forward's pin."""
    stages = Stages() if pinned is None else HopperStages(always=pinned)
    saved = attention, seed, z, activated
    return kernel.backward(Layer(**arguments), stages, grad, needs_grad, *saved)


_SAME: dict[str, Any] = {"backward": _backward, "saves": (*kernel.SAVES, "pinned"), "replay": True}


@hstu_attention_layer.kernel("triton", requires=_TRITON, **_SAME)
def _(**arguments: Any) -> Any:
    return *kernel.forward(Layer(**arguments), Stages()), None


@hstu_attention_layer.kernel("hopper", requires=[_HOPPER], **_SAME)
def _(**arguments: Any) -> Any:
    pinned = pins.is_pinned(hstu_attention.name, hstu_attention_layer.name)
    return *kernel.forward(Layer(**arguments), HopperStages(always=pinned)), pinned


@hstu_attention_layer.samples
def _(make: Any) -> Iterator[Any]:
    def sample(
        offsets: Tensor, rows: int, d: int, h: int, a: int, v: int, parts: int
    ) -> dict[str, Any]:
        return {
            "x": make(rows, d),
            "offsets": offsets,
            "uvqk_weight": make(d, 2 * h * (a + v), scale=d**-0.5),
            "output_weight": make(parts * h * v, d, scale=(h * v) ** -0.5),
            **{"heads": h, "qk_width": a, "v_width": v, "max_len": 80, "alpha": a**-0.5},
        }

    production = {"concat_u": True, "concat_attention": "raw", "uvqk_bias": make(48)}
    production |= {name: make(size) for name, size in zip(_NORMS, (20, 20, 14, 14), strict=True)}
    targets = {"num_targets": make.integers(2, 0, 3)}
    yield sample(make.offsets(5, 0, 19), 24, 20, 2, 5, 7, 3) | production | targets
    research = {"silu_all": True, "output_bias": make(50), "position_bias": make(21)}
    research |= {"time_bias": make(20), "timestamps": make.randint(0, 300, (47,))}
    yield sample(make.offsets(40, 4, start=1), 47, 50, 1, 50, 25, 1) | research
    kept = {"silu_all": True, "recompute": False, "group_norm": True, "uvqk_bias": make(192)}
    yield (
        sample(make.offsets(70, 3), 73, 64, 2, 16, 32, 1) | kept | {"window": 9, "target_group": 2}
    )
    yield sample(make.offsets(9), 9, 8, 1, 8, 8, 1) | {"recompute": False, "context": 2}
    yield sample(make.offsets(0, 0), 0, 8, 1, 8, 8, 1) | {"silu_all": True}
    yield sample(make.offsets(70, 0, 3), 73, 128, 2, 64, 64, 1) | targets


@hstu_attention_layer.workloads
def _(make: Any) -> Iterator[Any]:
    offsets = make.random_offsets(100, 1300)
    weights = {
        "uvqk_weight": make(512, 2048, scale=0.04),
        "output_weight": make(512, 512, scale=0.04),
    }
    sizes = {"heads": 4, "qk_width": 128, "v_width": 128, "max_len": 1300, "silu_all": True}
    yield {"x": make(int(offsets[-1]), 512), "offsets": offsets, **weights, **sizes}


hstu_attention_layer.shard_as_reference()

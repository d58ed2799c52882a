"""AlphaFold's pair ops beside cuEquivariance, whose functions are called through one signature."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import opsreg
from benchmarks import ways
from benchmarks.measure import Run, Workload, relative_error
from opsreg.compat import cuequivariance

PEER = "cuEquivariance"
Call = Callable[..., Tensor]


def _leaf(*shape: int, scale: float = 1.0, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return (scale * torch.randn(shape, device="cuda")).to(dtype).requires_grad_()


def _matrix(rows: int, columns: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return _leaf(rows, columns, scale=columns**-0.5, dtype=dtype)


def peers_library() -> Any:
    try:
        importlib.import_module("cuequivariance_ops_torch")
    except ImportError:
        return None
    return importlib.import_module("cuequivariance_torch")


def _workload(
    call: Call,
    args: tuple[Tensor, ...],
    exact: Callable[[], Tensor],
    *,
    compile_peer: bool,
    **floors: Any,
) -> Workload:
    """`call` takes a library and `args`. `exact` gives the result's first rows in float32."""

    def peer() -> Run | None:
        if (library := peers_library()) is None:
            return None
        theirs = partial(call, library)
        torch.compiler.reset()
        return partial(torch.compile(theirs) if compile_peer else theirs, *args)

    @torch.no_grad()
    def error(run: Run) -> float:
        with opsreg.pin("reference"):
            expected = exact()
        return relative_error([run()[:, : expected.shape[1]]], [expected])

    contenders = ways.of(partial(call, cuequivariance), args) | {PEER: peer}
    leaves = [x for x in args if x.requires_grad]
    return Workload(contenders, error, ("forward", "both"), lambda run: leaves, **floors)


def multiplication(n: int, width: int, hidden: int) -> Workload:
    parameters = {
        "p_in_weight": _matrix(2 * hidden, width),
        "g_in_weight": _matrix(2 * hidden, width),
    }
    parameters |= {"p_out_weight": _matrix(width, hidden), "g_out_weight": _matrix(width, width)}
    for name, size in (("norm_in", width), ("norm_out", hidden)):
        parameters |= {f"{name}_weight": _leaf(size), f"{name}_bias": _leaf(size)}
    names, x = list(parameters), _leaf(1, n, n, width)
    args = x, x.new_ones(1, n, n), *parameters.values()

    def call(library: Any, x: Tensor, mask: Tensor, *weights: Tensor) -> Tensor:
        return library.triangle_multiplicative_update(
            x, "outgoing", mask, **dict(zip(names, weights, strict=True))
        )

    flops = 2 * n * n * (5 * width * hidden + width**2 + n * hidden)
    moved = 2 * n * n * (3 * width + 6 * hidden)
    return _workload(
        call, args, lambda: call(cuequivariance, *(x.float() for x in args)), compile_peer=True,
        flops={"forward": flops, "both": 3 * flops},
        bytes_moved={"forward": moved, "both": 3 * moved},
    )  # fmt: skip


def triangle_attention(n: int, heads: int = 4, width: int = 32) -> Workload:
    q, k, v = (_leaf(1, n, heads, n, width) for _ in range(3))
    bias, mask = _leaf(1, 1, heads, n, n, dtype=torch.float32), q.new_ones(1, n, 1, 1, n).bool()

    def exact() -> Tensor:
        return cuequivariance.triangle_attention(*(x[:, :16].float() for x in (q, k, v)), bias)

    flops = 4 * heads * width * n**3
    return _workload(
        lambda library, *args: library.triangle_attention(*args), (q, k, v, bias, mask), exact,
        compile_peer=False, flops={"forward": flops, "both": 3.5 * flops},
    )  # fmt: skip


def pair_bias_attention(
    n: int, width: int = 768, pair_width: int = 384, heads: int = 12
) -> Workload:
    single, pair, wide = _leaf(1, n, width), _leaf(1, n, n, pair_width), torch.float32
    vectors = [_leaf(size, dtype=wide) for size in (width, width, pair_width)]
    matrices = [_matrix(width, width, wide) for _ in range(5)]
    args = (
        single,
        pair,
        single.new_ones(1, n),
        *vectors,
        _matrix(heads, pair_width, wide),
        *matrices,
    )

    def formula(
        library: Any, single: Tensor, pair: Tensor, mask: Tensor, *parameters: Tensor
    ) -> Tensor:
        w_ln_a, b_q, w_ln_z, w_z, w_q, *w_kvgo = parameters
        return library.attention_pair_bias(
            single, pair, mask, heads, w_ln_a, None, w_q, b_q, *w_kvgo, w_z,
            w_ln_z=w_ln_z, norm_kind="rms_norm",
        )[0]  # fmt: skip

    def call(library: Any, *args: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            return formula(library, *args)

    return _workload(
        call, args, lambda: formula(cuequivariance, *(x.float() for x in args)), compile_peer=True,
        bytes_moved={"forward": pair.nbytes, "both": 3 * pair.nbytes},
    )  # fmt: skip


WORKLOADS = {
    "P1": partial(multiplication, 512, 128, 128),
    "P2": partial(multiplication, 1024, 128, 128),
    "P3": partial(multiplication, 500, 128, 128),
    "P4": partial(multiplication, 512, 384, 256),
    "P5": partial(triangle_attention, 384),
    "P6": partial(triangle_attention, 768),
    "P7": partial(pair_bias_attention, 768),
    "P1-short": partial(multiplication, 203, 128, 128),
    "P1-narrow": partial(multiplication, 777, 64, 64),
    "P5-odd": partial(triangle_attention, 333),
    "P5-wide": partial(triangle_attention, 400, 2, 64),
}

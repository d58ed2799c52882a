"""The groups in which the attention kernels take their arguments."""

from typing import Any, NamedTuple

from torch import Tensor

from opsreg._triton import tl
from opsreg.kernels.hstu.attention.problem import Problem
from opsreg.launching import group


class Form(NamedTuple):
    HEADS: tl.constexpr
    TOGETHER: tl.constexpr
    """How many heads a program takes. See `bias`."""
    A: tl.constexpr
    """The width of q and k."""
    V: tl.constexpr
    GROUP: tl.constexpr
    """See `mask`."""
    FAST: tl.constexpr
    """See `silu_of_half`."""
    TF32: tl.constexpr
    SPLIT: tl.constexpr
    """See `pieces`."""


class Bias(NamedTuple):
    """Either table may be None."""

    positions: Any
    times: Any
    edges: Any
    q_times: Any
    k_times: Any
    time_cache: Any
    POSITIONS: tl.constexpr
    BUCKETS: tl.constexpr


class Output(NamedTuple):
    """Rows of ROW elements, whose heads begin at column AT."""

    start: Any
    before_silu: Any
    """If given, in the same layout, what is stored is multiplied by SiLU's slope there."""
    ROW: tl.constexpr
    AT: tl.constexpr


class SmallGradients(NamedTuple):
    """Any may be None."""

    scale: Any
    positions: Any
    times: Any


class Projection(NamedTuple):
    """One buffer [T, u + v + q + k columns] that takes dq, dk and dv."""

    grad: Tensor
    before_silu: Tensor | None
    """If q, k and v went through SiLU, its input, in the same layout."""


def output(x: Tensor) -> Output:
    return group(Output, x, None, int(x.shape[1]) * int(x.shape[2]), 0)


def gradient_outputs(
    p: Problem, needs_grad: tuple[str, ...], into: Projection | None
) -> tuple[dict[str, Any], Any, Any, Any]:
    """New gradients by name, and where dq, dk and dv go, or None if their kernel need not run.

    In a projection dv has no `start` of its own, as a compiled kernel may write a buffer only once.
    """
    if into is not None:
        ha, hv = (int(x.shape[1]) * int(x.shape[2]) for x in (p.q, p.v))
        row = 2 * (hv + ha)
        grad_q, grad_k = (group(Output, *into, row, at) for at in (2 * hv, row - ha))
        return {}, grad_q, grad_k, group(Output, None, None, row, hv)
    of_keys = {"k", "v"} & {*needs_grad}
    names = ("q" if {*needs_grad} - of_keys else "") + ("kv" if of_keys else "")
    grads = {name: getattr(p, name).new_empty(getattr(p, name).shape) for name in names}
    outputs = {name: output(grad) for name, grad in grads.items()}
    return grads, outputs.get("q"), outputs.get("k"), outputs.get("v")

"""The accuracy rule.

Against the reference in float64, a result's greatest error is at most twice that of the reference
run in the result's dtype, plus one rounding step of that dtype. With TF32 on, that is TF32's step:
cuBLAS may keep float32 for small products, so the reference's error need not show it.

Large elements excuse no small ones: the rule holds again below each sixteenth of the largest.
"""

from collections.abc import Callable, Iterator, Sequence
from unittest import SkipTest

import torch
from torch import Tensor

from opsreg import _torch
from opsreg.registry.call import is_float8

_TF32_STEP = 2**-10
_OVERFLOWED_STEPS = 4
"""What an element may be off by, where the reference overflows and so sets no standard."""
_TIER, _GAP = 16, 256
_FEWEST, _LEAST_SHARE = 8, 0.1

Draws = Callable[[], Sequence[tuple[Tensor, Tensor]]]


class NotRun(SkipTest):
    """A check could run or judge nothing, so it neither holds nor fails."""


def assert_accurate(
    got: Tensor,
    rounded: Tensor,
    exact: Tensor,
    name: str = "result",
    *,
    others: Draws = tuple,
    step: float | None = None,
) -> None:
    """`rounded` is the reference's result in the working dtype, and `exact` in float64.

    The reference can be exact by luck. So where `others` gives those two for more draws of the
    inputs, its error counts as no less than in nine of ten of them.
    """
    require(got.shape == rounded.shape, f"{name} has shape {got.shape}, not {rounded.shape}")
    require(got.dtype == rounded.dtype, f"{name} is {got.dtype}, not {rounded.dtype}")
    if not got.is_floating_point():
        require(torch.equal(got, exact), f"{name} differs from the reference")
        return
    tf32 = got.is_cuda and got.dtype == torch.float32 and _torch.tf32_enabled()
    step = step or (_TF32_STEP if tf32 else torch.finfo(got.dtype).eps)
    nearest = exact.to(got.dtype)
    if is_float8(got.dtype):
        got, rounded, exact, nearest = (x.float() for x in (got, rounded, exact, nearest))
    is_judged = exact.isfinite() & ~(nearest.isinf() & same_values(got, nearest))
    require(
        identical(got[~exact.isfinite()].double(), exact[~exact.isfinite()].double()),
        f"{name} differs where the reference is not finite",
    )
    got, rounded, exact = (x.detach()[is_judged].double() for x in (got, rounded, exact))
    errors = (got - exact).abs()
    for members, scale, share in _tiers(rounded, exact, step):
        error, standard = float(errors[members].max()), _error(rounded[members], exact[members])
        if not rounded[members].isfinite().all():
            share *= _OVERFLOWED_STEPS
        if error > 2 * standard + share * scale:
            limit = torch.inf if members.all() else scale
            drawn = sorted(_error(*pair, below=limit) for pair in others())
            standard = max([standard, *drawn[: len(drawn) * 9 // 10]])
        allowed = 2 * standard + share * scale
        among = "" if members.all() else f" among its elements up to {scale:.3g}"
        require(
            error <= allowed,
            f"{name} is off by {error:.3g}{among}, where the reference is off by {standard:.3g} "
            f"and {allowed:.3g} is allowed",
        )


def _error(rounded: Tensor, exact: Tensor, below: float = torch.inf) -> float:
    errors = (rounded.double() - exact.double()).abs()[exact.double().abs() <= below]
    return float(errors.nan_to_num(0, 0).max()) if errors.numel() else 0.0


def _tiers(rounded: Tensor, exact: Tensor, step: float) -> Iterator[tuple[Tensor, float, float]]:
    """Sets of elements, each with its largest and the share of that by which it may be off.

    What is small only by cancellation forms none. Below a wide gap the rule is whole. Elsewhere a
    kernel's errors need not shrink with the elements, so it asks for half of the digits.
    """
    if not exact.numel():
        return
    size = exact.abs()
    yield torch.ones_like(size, dtype=torch.bool), (scale := float(size.max())), step
    is_sound = (rounded - exact).abs() <= size / 8
    sizes = size[is_sound & (size > 0)]
    while len(below := sizes[sizes <= scale / _TIER]) >= _FEWEST:
        scale, is_many = float(below.max()), len(below) >= _LEAST_SHARE * len(sizes)
        above = size[size > scale].min()
        is_apart = above >= _GAP * scale and (is_many or above >= size.max() / _TIER)
        if is_apart or is_many:
            yield is_sound & (size <= scale), scale, step if is_apart else step**0.5


def identical(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(same_values(a, b).all())


def same_values(a: Tensor, b: Tensor) -> Tensor:
    if is_float8(a.dtype):
        a, b = a.float(), b.float()
    return (a == b) | (a.isnan() & b.isnan())


def require(condition: object, message: str) -> None:
    """`assert` that `python -O` does not remove."""
    if not condition:
        raise AssertionError(message)

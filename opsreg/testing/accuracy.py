"""The accuracy rule.

Against the reference in float64, a result's greatest error is at most twice that of the reference
run in the result's dtype, plus one rounding step of that dtype. With TF32 on, that is TF32's step:
cuBLAS may keep float32 for small products, so the reference's error need not show it.
"""

import torch
from torch import Tensor

from opsreg import _torch

_TF32_STEP = 2**-10


def assert_accurate(got: Tensor, rounded: Tensor, exact: Tensor, name: str = "result") -> None:
    """`rounded` is the reference's result in the working dtype, and `exact` in float64."""
    require(got.shape == rounded.shape, f"{name} has shape {got.shape}, not {rounded.shape}")
    require(got.dtype == rounded.dtype, f"{name} is {got.dtype}, not {rounded.dtype}")
    if not got.is_floating_point():
        require(torch.equal(got, exact), f"{name} differs from the reference")
        return
    finite = exact.isfinite()
    require(
        identical(got[~finite].double(), exact[~finite].double()),
        f"{name} differs where the reference is not finite",
    )
    if not finite.any():
        return
    truth = exact[finite].double()
    error, reference_error = (
        (x[finite].double() - truth).abs().max().item() for x in (got, rounded)
    )
    tf32 = got.is_cuda and got.dtype == torch.float32 and _torch.tf32_enabled()
    step = _TF32_STEP if tf32 else torch.finfo(got.dtype).eps
    allowed = 2 * reference_error + step * truth.abs().max().item()
    require(
        error <= allowed,
        f"{name} is off by {error:.3g}, where the reference is off by {reference_error:.3g} "
        f"and {allowed:.3g} is allowed",
    )


def identical(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(same_values(a, b).all())


def same_values(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | (a.isnan() & b.isnan())


def require(condition: object, message: str) -> None:
    """`assert` that `python -O` does not remove."""
    if not condition:
        raise AssertionError(message)

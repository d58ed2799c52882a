"""Whether two sets of results differ by more than rounding can explain."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from opsreg._torch import graphs

Results = Mapping[str, Any]

_AMPLITUDES = (1,) * 16 + (2,) * 8 + (4,) * 8
"""Of the noise in each rerun, in rounding steps."""
_MOST_UNSTABLE = 0.9


def difference(got: Results, expected: Results, tolerance: float) -> str | None:
    """`tolerance` is a share of each result's largest finite element."""
    for name, want in expected.items():
        if isinstance(want, Tensor) and (problem := _differs(got[name], want, tolerance)):
            return f"{name} {problem}"
    return None


def tolerance_of(epsilon: float) -> float:
    """Between runs of the same code at other sizes."""
    return epsilon ** (2 / 3)


def unexplained(
    got: Results, expected: Results, rerun: Callable[[], Results], epsilon: float
) -> str | None:
    """A difference that the model does not show by itself, when its roundings fall otherwise.

    Rounding can tip a `topk` or a comparison, and so move some elements far. So the model runs
    again with noise in every operation, and each element must lie where those runs can take it.
    """
    tolerance = epsilon**0.5
    if (first := difference(got, expected, tolerance)) is None:
        return None
    names = [n for n in expected if difference({n: got[n]}, {n: expected[n]}, tolerance)]
    if any(_kind(got[name]) != _kind(expected[name]) for name in names):
        return first
    wrong = {name: _are_apart(got[name], expected[name], tolerance) for name in names}
    reach = {name: torch.zeros_like(_wide(expected[name]).abs()) for name in names}
    shares = dict.fromkeys(names, 0.0)
    for runs, amplitude in enumerate(_AMPLITUDES, start=1):
        with _Noise(amplitude * epsilon):
            again = rerun()
        for name in names:
            want, other = expected[name], again[name]
            if _kind(other) != _kind(want):
                continue
            moved = _are_apart(other, want, tolerance)
            shares[name] += float(moved.float().mean())
            distance = (_wide(other) - _wide(want)).abs().nan_to_num(torch.inf)
            if not (want.is_floating_point() or want.is_complex()):
                distance = distance.masked_fill(moved, torch.inf)
            reach[name] = reach[name].maximum(distance)
            wrong[name] &= ~((_wide(got[name]) - _wide(want)).abs() <= 2 * reach[name])
        if runs >= 4 and not any(x.any() for x in wrong.values()):
            if max(shares.values()) <= _MOST_UNSTABLE * runs:
                return None
            return f"{first}, but nearly all of it varies by chance, so it needs verify=False"
    return first


class _Noise(graphs.TorchDispatchMode):
    """Moves each new floating result by up to `share` of itself."""

    def __init__(self, share: float) -> None:
        super().__init__()
        self._share = share

    def __torch_dispatch__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = f(*args, **(kwargs or {}))
        if graphs.makes_new_values(f):
            for x in (x for x in graphs.tensors_in(results) if x.is_floating_point() and x.numel()):
                share = self._share * (2 * torch.rand_like(x, dtype=torch.float32) - 1)
                x.copy_(_wide(x) * (1 + share.to(_wide(x).dtype)))
        return results


def _wide(x: Tensor) -> Tensor:
    if x.is_floating_point() or x.is_complex():
        return x.float() if x.itemsize < 4 else x
    return x.double()


def _are_apart(got: Tensor, want: Tensor, tolerance: float) -> Tensor:
    if not (want.is_floating_point() or want.is_complex()) or want.numel() == 0:
        return got != want
    got, want = _wide(got), _wide(want)
    return ~torch.isclose(got, want, rtol=0, atol=tolerance * _largest(want), equal_nan=True)


def _largest(x: Tensor) -> float:
    return float(_wide(x).abs().nan_to_num(0, 0).max())


def _differs(got: Any, want: Tensor, tolerance: float) -> str | None:
    if _kind(got) != _kind(want):
        return f"is {_kind(got)}, but should be {_kind(want)}"
    if not (count := int(_are_apart(got, want, tolerance).sum())):
        return None
    if not (want.is_floating_point() or want.is_complex()):
        return f"differs in {count} elements"
    error = float((_wide(got) - _wide(want)).abs().max())
    return f"is off by {error:.3g}, where the largest is {_largest(want):.3g}"


def _kind(x: Any) -> str:
    return f"{x.dtype}{list(x.shape)}" if isinstance(x, Tensor) else repr(x)

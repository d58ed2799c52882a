"""Deciding and describing conditions on sizes that may be sympy expressions with ranges."""

from dataclasses import replace
from typing import Any, Literal

import torch

from opsreg import _torch
from opsreg.registry.call import Call, Mode, TensorFacts

Verdict = Literal["yes", "no", "unproven"]


def decide(condition: bool | torch.SymBool, mode: Mode) -> Verdict:
    """Whether the condition holds for every size that the traced program will accept.

    Compiled code may guard on the answer, and is compiled again when the guard fails. An exported
    program cannot, so there the ranges alone must settle it.
    """
    if isinstance(condition, bool):
        return "yes" if condition else "no"
    if mode == "compile" and _torch.example_value(condition) is not None:
        return "yes" if bool(condition) else "no"
    always, ever = map(bool, _torch.bounds(condition))
    return "yes" if always else "unproven" if ever else "no"


def at_example_sizes(call: Call) -> Call:
    def concrete(x: Any) -> Any:
        if isinstance(x, TensorFacts):
            return TensorFacts(
                tuple(map(concrete, x.shape)), tuple(map(concrete, x.strides)), x.dtype
            )
        example = _torch.example_value(x) if isinstance(x, torch.SymInt) else None
        return x if example is None else int(example)

    return replace(call, arguments={name: concrete(x) for name, x in call.arguments.items()})


def span(size: Any) -> tuple[int, int | None]:
    """The least and the greatest value of a size. None stands for no upper bound."""
    if not _torch.is_symbolic(size):
        return size, size
    low, high = _torch.bounds(size)
    return int(max(low, 0)), int(high) if high < 2**62 else None


def show(value: Any) -> str:
    """A value, or the range of a symbolic size, such as `1..512`."""
    if not _torch.is_symbolic(value):
        return repr(value)
    low, high = span(value)
    return str(low) if low == high else f"{low}..{'' if high is None else high}"

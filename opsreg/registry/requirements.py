"""What a kernel needs of a call, why a call falls short, and what to do about it."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from opsreg import _torch, _triton, targets
from opsreg.errors import ArgumentError, DeclarationError
from opsreg.registry import lists
from opsreg.registry.call import Call, TensorFacts, dtype_name
from opsreg.registry.symbolic import show, span

Text = str | Callable[[Call], str]


@dataclass(frozen=True)
class Requirement:
    """A condition on a call.

    `holds` returns a comparison of sizes as it is, joined by `&` and `|`. Branching on one would
    fix a dynamic size to its example. `reason` and `remedy` are read only when it fails.
    An `advisory` one says where the kernel pays, not where it is right, so a pin overrides it.
    """

    holds: Callable[[Call], Any]
    reason: Text
    remedy: Text = ""
    advisory: bool = False
    names: tuple[str, ...] = ()
    """The arguments that it reads, which are checked when a kernel is declared."""


def gpu(oldest: str = "sm80") -> Requirement:
    """Triton, on an NVIDIA GPU no older than `oldest` or eagerly in its interpreter."""
    arch = targets.named(oldest).arch

    def holds(call: Call) -> bool:
        if call.target.interpreted:
            return _triton.INSTALLED and call.mode == "eager" and not has_bfloat16(call)
        return _triton.INSTALLED and call.target.arch >= max(arch, 1)

    def has_bfloat16(call: Call) -> bool:
        return any(x.dtype == torch.bfloat16 for x in call.tensors.values())

    def shortfall(call: Call) -> tuple[str, str]:
        if not _triton.INSTALLED:
            return "Triton is not installed", "pip install triton"
        if not call.target.interpreted:
            return f"the target is {call.target.name}", f"use an NVIDIA GPU, {oldest} or newer"
        if call.mode != "eager":
            return "Triton's interpreter cannot be traced", "unset TRITON_INTERPRET"
        return "Triton's interpreter computes bfloat16 wrongly", "cast to float16 or float32"

    return Requirement(holds, lambda call: shortfall(call)[0], lambda call: shortfall(call)[1])


def only_on(name: str) -> Requirement:
    """Triton on this one architecture, and not in its interpreter, as a Gluon kernel needs."""
    arch = targets.named(name).arch
    return Requirement(
        lambda call: _triton.INSTALLED and call.target.arch == arch,
        f"it runs only on {name}",
    )


def all_of(*parts: Requirement) -> Requirement:
    """A requirement that names only its first unmet part, for a kernel that most calls pass by."""

    def holds(call: Call) -> Any:
        result: Any = True
        for part in parts:
            if (result := result & part.holds(call)) is False:
                break
        return result

    def reason(call: Call) -> str:
        text = next(part for part in parts if not _torch.is_known(part.holds(call))).reason
        return text if isinstance(text, str) else text(call)

    return Requirement(holds, reason)


def on_hopper(name: str, *more: Requirement) -> Requirement:
    """What every Gluon kernel of ours needs: sm90, and factors like `name` in at most 16 bits."""
    narrow = Requirement(lambda call: call[name].dtype.itemsize <= 2, f"it needs {name} in 16 bits")
    return all_of(only_on("sm90"), narrow, *more)


def on_cpu() -> Requirement:
    return Requirement(
        lambda call: call.target.name in ("cpu", "interpreter"), "it runs only on CPU tensors"
    )


def eager_cpu() -> Requirement:
    """Real CPU tensors, whose values a kernel may read on the host."""
    return Requirement(
        lambda call: call.mode == "eager" and call.target.name in ("cpu", "interpreter"),
        "it runs only on CPU tensors in eager mode",
    )


def dtypes(*allowed: torch.dtype) -> Requirement:
    """Every floating-point tensor has one of these dtypes."""
    if not allowed or not all(isinstance(dtype, torch.dtype) for dtype in allowed):
        raise DeclarationError(f"dtypes got {allowed}; write dtypes(torch.float32, torch.bfloat16)")

    def others(call: Call) -> list[str]:
        return [
            f"{name} is {dtype_name(x.dtype)}"
            for name, x in call.tensors.items()
            if (x.dtype.is_floating_point or x.dtype.is_complex) and x.dtype not in allowed
        ]

    return Requirement(
        lambda call: not others(call),
        lambda call: others(call)[0],
        f"cast to {' or '.join(map(dtype_name, allowed))}",
    )


def same_dtype(name: str, other: str) -> Requirement:
    return Requirement(
        lambda call: call[name].dtype == call[other].dtype,
        f"{other} has another dtype than {name}",
        f"keep {other} in {name}'s dtype",
    )


def at_most(name: str, dim: int, limit: int) -> Requirement:
    """`name.shape[dim] <= limit`, if that tensor is given."""
    declare = f"bound it: give its Dim max={limit}"
    return _on_size(name, dim, lambda size: size <= limit, f"at most {limit}", declare)


def multiple_of(name: str, dim: int, factor: int) -> Requirement:
    """`name.shape[dim] % factor == 0`, if that tensor is given."""
    declare = f"declare it as {factor} * Dim(...)"
    return _on_size(name, dim, lambda size: size % factor == 0, f"a multiple of {factor}", declare)


def _on_size(
    name: str, dim: int, test: Callable[[Any], Any], need: str, declare: str
) -> Requirement:
    size = f"{name}.shape[{dim}]"

    def sizes(call: Call) -> list[Any]:
        tensors = _tensors(call, name)
        if any(not -len(x.shape) <= dim < len(x.shape) for x in tensors):
            raise ArgumentError(f"{name} has too few axes for a kernel's requirement on {size}")
        return [x.shape[dim] for x in tensors]

    def worst(call: Call) -> Any:
        return next(size for size in sizes(call) if not _torch.is_known(test(size)))

    def remedy(call: Call) -> str:
        low, high = span(worst(call))
        return f"make {size} {need}" if low == high else declare

    return Requirement(
        lambda call: functools.reduce(operator.and_, map(test, sizes(call)), True),
        lambda call: f"{size} is {show(worst(call))}, and must be {need}",
        remedy,
        names=(name,),
    )


def _tensors(call: Call, *names: str) -> list[TensorFacts]:
    """Those that are given, with the members of lists."""
    return [x for key, x in call.tensors.items() if lists.owner(key) in names]


def equals(name: str, value: Any) -> Requirement:
    """The argument `name`, not a tensor, has this value."""
    return Requirement(
        lambda call: not isinstance(call[name], TensorFacts) and call[name] == value,
        f"it needs {name} to be {value!r}",
        f"pass {name}={value!r}",
        names=(name,),
    )


def contiguous(*names: str) -> Requirement:
    """These tensors are contiguous, where given."""

    def holds(call: Call) -> Any:
        result: Any = True
        for x in _tensors(call, *names):
            dense = 1
            for size, stride in zip(x.shape[::-1], x.strides[::-1], strict=True):
                result &= (stride == dense) | (size == 1)
                dense *= size
        return result

    reason = f"it needs {' and '.join(names)} contiguous"
    return Requirement(holds, reason, "call .contiguous()", names=names)


def no_gradients(*names: str) -> Requirement:
    """These tensors need no gradient, as the backward gives them none."""
    return Requirement(
        lambda call: call.needs_grad.isdisjoint(names),
        f"it has no gradient for {' and '.join(names)}",
        "detach or freeze those tensors",
        names=names,
    )


def atomic_gradients(*names: str) -> Requirement:
    """The backward sums these gradients by float atomics, so their last bits vary between runs."""
    return Requirement(
        lambda call: not call.deterministic or call.needs_grad.isdisjoint(names),
        f"it sums the gradients of {' and '.join(names)} in no fixed order",
        "turn off torch.use_deterministic_algorithms, or freeze those tensors",
        names=names,
    )


def pays_in_compiled_training_with(name: str) -> Requirement:
    """With gradients, Inductor's fusion of the reference is faster unless this option is on."""
    return Requirement(
        lambda call: call.mode != "compile" or not call.needs_grad or bool(call[name]),
        f"with gradients and no {name}, the compiled reference is faster",
        advisory=True,
    )

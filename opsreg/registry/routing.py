"""Which route a call takes. Dispatch, `explain` and the report all ask `route`."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from opsreg.errors import RouteError
from opsreg.registry.call import Call
from opsreg.registry.entry import REFERENCE, Entry, Kernel
from opsreg.registry.requirements import Requirement, Text, equals
from opsreg.registry.signatures import fault
from opsreg.registry.symbolic import Verdict, decide


@dataclass(frozen=True)
class Objection:
    """One reason for which a kernel was passed over."""

    kernel: str
    verdict: Verdict
    reason: str
    remedy: str

    def __str__(self) -> str:
        unproven = "unproven: " if self.verdict == "unproven" else ""
        remedy = f" ({self.remedy})" if self.remedy else ""
        return f"not {self.kernel}: {unproven}{self.reason}{remedy}"


@dataclass(frozen=True)
class Decision:
    """A call's route, and what stood against each kernel ahead of it."""

    op: str
    target: str
    route: str
    reason: str
    objections: tuple[Objection, ...] = ()

    def __str__(self) -> str:
        head = f"{self.op} on {self.target}: {self.route} ({self.reason})"
        return "\n  ".join([head, *map(str, self.objections)])


def route(entry: Entry, call: Call, pinned: str | None = None, *, worded: bool = True) -> Decision:
    """The pinned route, or else the first kernel that is eligible, or else the reference.

    Unless `worded`, objections have no text, which might hold a size.
    """
    op, target = entry.name, call.target.name
    if pinned == REFERENCE:
        return Decision(op, target, REFERENCE, "pinned")
    if pinned is not None and pinned not in entry.routes:
        raise RouteError(
            f"{op} is pinned to {pinned!r}, but its routes are {', '.join(entry.routes)}; "
            "to pin other ops only, name them: opsreg.pin(route, op)"
        )
    objections: tuple[Objection, ...] = ()
    for kernel in (k for k in entry.kernels if pinned in (None, k.name)):
        against = tuple(
            _objections(entry, kernel, call, advised=pinned is None, worded=worded or bool(pinned))
        )
        if not against:
            reason = "pinned" if pinned else "its requirements hold"
            return Decision(op, target, kernel.name, reason, objections)
        objections += against
    if pinned is not None:
        head = f"{op} is pinned to {pinned!r}, which cannot run this call:"
        raise RouteError("\n  ".join([head, *map(str, objections)]))
    reason = "no kernel is eligible" if entry.kernels else "the op has no kernel"
    return Decision(op, target, REFERENCE, reason, objections)


def is_eligible(entry: Entry, call: Call, name: str) -> bool:
    """Whether the route can be pinned."""
    named = (kernel for kernel in entry.kernels if kernel.name == name)
    return not any(any(_objections(entry, kernel, call, advised=False)) for kernel in named)


def _objections(
    entry: Entry, kernel: Kernel, call: Call, *, advised: bool, worded: bool = False
) -> Iterator[Objection]:
    def read(text: Text) -> str:
        return text if isinstance(text, str) else text(call) if worded else ""

    for requirement in (*kernel.requires, *_implied(entry, kernel)):
        if requirement.advisory and not advised:
            continue
        condition = requirement.holds(call)
        if not isinstance(condition, bool | torch.SymBool):
            raise fault(
                requirement.holds,
                f"a requirement of {entry.name}'s kernel {kernel.name!r} returned {condition!r}, "
                "but must return a bool or a comparison of sizes",
            )
        verdict = decide(condition, call.mode)
        if verdict != "yes":
            reason, remedy = read(requirement.reason), read(requirement.remedy)
            yield Objection(kernel.name, verdict, reason, remedy)


_NO_GRADIENTS = Requirement(
    lambda call: not call.needs_grad,
    "it has no backward, and gradients are needed",
    "call it under torch.no_grad()",
)
_NO_TRANSFORMS = Requirement(
    lambda call: not call.transformed,
    "a tensor subclass, torch.func, forward-mode AD or jit.trace has to see every operation",
)


def _implied(entry: Entry, kernel: Kernel) -> Iterator[Requirement]:
    """What a kernel needs without having to say so."""
    yield _NO_TRANSFORMS
    if kernel.backward is None:
        yield _NO_GRADIENTS
    for name, default in entry.defaults.items():
        if name not in kernel.forward_takes:
            yield equals(name, default)

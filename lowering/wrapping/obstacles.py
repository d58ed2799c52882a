"""Whether wrapped code can be traced and packaged, found by running it on fake tensors."""

import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch

from opsreg import _torch, targets
from opsreg._torch import autograd, dynamic, graphs, watching
from opsreg.launching import carrier
from opsreg.launching.launches import read_by
from opsreg.lowering import freshness
from opsreg.lowering.wrapping.tape import TapedCall
from opsreg.registry.call import Call
from opsreg.registry.entry import Entry, Kernel
from opsreg.registry.requirements import Requirement


class Obstacle(NamedTuple):
    reason: str
    is_traced: bool = False
    """Whether only packaging is in question: the code traces, to a call of a custom op."""


class _ReadsValues(Exception):
    pass


class _Watching(graphs.TorchDispatchMode):
    supports_higher_order_operators = True
    custom: Obstacle | None = None

    def __torch_dispatch__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _torch.is_operator(f) and f.namespace != "prim" and watching.is_opaque(f):
            reason = f"it calls the custom op {graphs.bare_name(f)}"
            if self.custom is None or self.custom.is_traced:
                self.custom = Obstacle(reason, is_traced=f.namespace != "c10d")
        results = f(*args, **(kwargs or {}))
        if _torch.is_operator(f) and f.namespace == "aten" and dynamic.has_read(f, args, results):
            raise _ReadsValues
        return results


def find(entry: Entry, kernel: Kernel, call: Call) -> Obstacle | None:
    """It adds no guard. The backward is tried too, if gradients are needed."""
    if kernel.is_opaque:
        return Obstacle("it is declared opaque")
    device = "cuda" if call.target.arch and torch.cuda.is_available() else "cpu"
    sizes = [n for x in call.tensors.values() for n in (*x.shape, *x.strides)]
    wanted = tuple(key for key in call.tensors if key in call.needs_grad)
    try:
        with (
            freshness.unwatched(),
            dynamic.symbolic_sizes([*sizes, *call.arguments.values()]),
            targets.assume(call.target),
            autograd.afresh(recording=bool(wanted)),
            read_by(carrier.require_carriable),
            _Watching() as mode,
        ):
            tensors = {
                key: torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device=device)
                for key, x in call.tensors.items()
            }
            leaves = [tensors[key].requires_grad_() for key in wanted]
            given = {**call.arguments, **tensors, **{key: tensors[key].clone() for key in wanted}}
            outputs = graphs.tensors_in(TapedCall(entry, kernel, wanted, traced=False)(given))
            if ends := [x for x in outputs if x.requires_grad]:
                torch.autograd.grad(ends, leaves, [*map(torch.empty_like, ends)], allow_unused=True)
    except Exception as error:
        at = _place(traceback.walk_tb(error.__traceback__))
        if isinstance(error, _ReadsValues) or dynamic.needs_values(error):
            return Obstacle(f"it reads a tensor's values{at}")
        summary = f"{type(error).__name__}: {error}".splitlines()[0][:160]
        return Obstacle(f"on fake tensors it raises {summary}{at}")
    return mode.custom


def packageable(entry: Entry, name: str) -> Requirement:
    """For the wrapped kernel of that name, so that a package takes the next route in its place."""

    def obstacle(call: Call) -> Any:
        return find(entry, next(k for k in entry.kernels if k.name == name), call)

    return Requirement(
        lambda call: call.mode != "export" or obstacle(call) is None,
        lambda call: f"it cannot be packaged, since {obstacle(call).reason}",
        "a package needs a route that only allocates, calls torch and launches Triton",
    )


def _place(frames: Iterable[tuple[FrameType, int]]) -> str:
    own = [(f.f_code.co_filename, n) for f, n in frames if not freshness.is_library(f.f_globals)]
    return f", at {Path(own[-1][0]).name}:{own[-1][1]}" if own else ""

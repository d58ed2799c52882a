"""How users steer ops from outside: by forcing a route, or by having formulas replaced."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from opsreg._torch import graphs
from opsreg.declare.declaration import Op
from opsreg.errors import ArgumentError
from opsreg.lowering.rewriting import rewrite
from opsreg.registry import pins
from opsreg.registry.entry import (
    ENTRIES,
    find,
)


@contextmanager
def pin(route: str, op: "Op[..., Any] | str | None" = None) -> Iterator[None]:
    """Forces a route on one op or on all, for this thread, inside a `with` block.

    A call that the route cannot run raises `RouteError` with every reason.
    """
    entries = list(ENTRIES.values()) if op is None else [find(getattr(op, "name", str(op)))]
    if not any(route in entry.routes for entry in entries):
        known = dict.fromkeys(name for entry in entries for name in entry.routes)
        raise ArgumentError(f"route is {route!r}, but must be one of {', '.join(known)}")
    # Backward stays on this thread, so that a checkpoint is recomputed by the same route.
    compiling = torch.compiler.is_dynamo_compiling()
    this_thread = nullcontext() if compiling else torch.autograd.set_multithreading_enabled(False)
    with this_thread, pins.added(route if op is None else f"{entries[0].name}={route}"):
        yield


def rewriting(
    options: Mapping[str, Any] | None = None, *, ops: "Iterable[Op[..., Any] | str] | None" = None
) -> dict[str, Any]:
    """`options` for `torch.compile`, with a pass that puts ops in place of their formulas.

    The pass follows any `pre_grad_custom_pass` that is in `options`, or else set in Inductor's
    config by now. `ops` defaults to every op with a kernel and samples that asks nothing of its
    tensors' values.
    """
    named = None if ops is None else [find(getattr(op, "name", str(op))) for op in ops]
    for entry in named or ():
        if not entry.samples or entry.mutates or not (entry.outputs and entry.is_flat):
            raise ArgumentError(
                f"{entry.name} needs samples, and no lists, optional outputs or work in place, "
                "to be rewritten"
            )
    return graphs.with_pre_grad_pass(
        dict(options or {}), lambda graph: rewrite(graph, "compile", named)
    )

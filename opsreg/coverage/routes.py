"""Exports a model, then asks the router about each of its op nodes in each mode."""

from dataclasses import dataclass
from typing import Any, get_args

import torch
from torch import nn

from opsreg import _torch, targets
from opsreg.export.tracing import for_inference, source_line, trace
from opsreg.lowering.dispatch import explain
from opsreg.lowering.library import PINS_ARGUMENT
from opsreg.registry import pins
from opsreg.registry.call import Mode
from opsreg.registry.entry import ENTRIES
from opsreg.registry.routing import Decision


@dataclass(frozen=True)
class OpCall:
    op: str
    source: str
    decisions: dict[str, Decision]
    """By mode: `"eager"`, `"compile"` and `"export"`."""


@dataclass(frozen=True)
class Report:
    calls: tuple[OpCall, ...]


def report(
    model: nn.Module,
    args: tuple[Any, ...],
    *,
    dynamic_shapes: Any = None,
    target: str | None = None,
) -> Report:
    """The inference route of each op call in a model that `torch.export` can trace.

    Eager and compiled routes are those of the example's sizes, and exported ones hold for all of
    `dynamic_shapes`. `target`, such as `"sm90"`, needs no such GPU.
    """
    if target is not None:
        targets.named(target)
    with for_inference(model):
        # Pins may name a kernel that only the target can run, so they apply after tracing.
        with pins.added("reference"):
            program = trace(model, args, dynamic_shapes)
        graphs = (m.graph for m in program.graph_module.modules() if hasattr(m, "graph"))
        nodes = (node for graph in graphs for node in graph.nodes)  # type: ignore[union-attr]
        return Report(tuple(_call(node, target) for node in nodes if _is_ours(node)))


def _is_ours(node: torch.fx.Node) -> bool:
    return _torch.is_operator(node.target) and node.target.name() in ENTRIES  # type: ignore


def _call(node: torch.fx.Node, target: str | None) -> OpCall:
    entry = ENTRIES[node.target.name()]  # type: ignore[union-attr]
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
    kwargs = dict(kwargs)
    outer_pins = f"{pins.current()},reference".strip(",")
    inner_pins = str(kwargs.pop(PINS_ARGUMENT, "")).removeprefix(outer_pins)
    arguments = entry.bind(args, kwargs)
    modes: tuple[Mode, ...] = get_args(Mode)
    with pins.added(inner_pins):
        decisions: dict[str, Decision] = {
            mode: explain(entry, arguments, target, mode, on_example=mode != "export")
            for mode in modes
        }
    return OpCall(entry.name, source_line(node), decisions)

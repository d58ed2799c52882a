"""An exported program's calls, read from its nodes without running the program."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, Node

from opsreg import _torch
from opsreg._torch import graphs, saved, watching
from opsreg._torch.graphs import tensors_in
from opsreg.coverage.compiling import rewrites
from opsreg.coverage.eager import Walk, opaque
from opsreg.export.building import sources
from opsreg.export.program import program_files
from opsreg.registry.entry import ENTRIES


def read(path: Path) -> tuple[Graph, str]:
    """The graph in a file of `torch.export.save`, and the type of its tensors' device."""
    with program_files.opened(path) as file:
        return saved.graph(file.program, ENTRIES.__contains__), file.device_type


class ProgramWalk(Walk):
    """Makes each node's call again, on the fake tensors that the graph records."""

    def read(self, graph: Graph) -> None:
        if (mode := graphs.fake_mode_of(graph)) is not None:
            with self.running(), torch.no_grad(), mode, graphs.without_guards(mode):
                self._read(graph)
            self.top.findings += rewrites(graph, "export")

    def _read(self, graph: Graph) -> None:
        for node in graph.nodes:
            self.place = lambda node=node: sources.of_node(node)  # type: ignore[misc]
            target: Any = node.target
            if isinstance(target, saved.Uncalled) and target.is_opaque:
                self.top.findings.append(("blockers", opaque(self.place(), target.name)))
            elif _is_ours(target) or (
                _torch.is_operator(target) and tensors_in(graphs.value(node))
            ):
                self._call(node)
            if _reads_data(node):
                self.on_read("a number or a size")
            for inner in graphs.subgraphs(node).values():
                with _autocast_of(node):
                    self._read(inner)

    def _call(self, node: Node) -> None:
        def twin(source: Node) -> Any:  # A call may change its arguments' shapes.
            value = graphs.value(source)
            return _torch.pytree.tree_map_only(torch.Tensor, torch.detach, value)

        target: Any = node.target
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), twin)
        try:
            target(*args, **kwargs)
        except RuntimeError:  # It leant on an assertion about data that came before it.
            if _is_ours(target):
                raise
        watching.forget_unbacked(tensors_in((args, kwargs, graphs.value(node)))[0].fake_mode)  # type: ignore[attr-defined]


def _is_ours(target: Any) -> bool:
    return _torch.is_operator(target) and target.name() in ENTRIES


def _reads_data(node: Node) -> bool:
    """Whether a number or a size that depends on data first appears at this node."""

    def unknown(value: Any) -> set[Any]:
        leaves = _torch.pytree.tree_leaves(value)
        sizes = [n for x in leaves for n in (x.shape if torch.is_tensor(x) else [x])]
        symbolic = (
            n for n in sizes if isinstance(n, torch.SymInt | torch.SymFloat | torch.SymBool)
        )
        unbacked = (n for n in symbolic if _torch.example_value(n) is None)
        return {s for n in unbacked for s in _torch.expression(n).free_symbols if str(s)[0] != "s"}

    inputs = [graphs.value(source) for source in node.all_input_nodes]
    if not _torch.is_operator(node.target):
        return False
    return node.target is torch.ops.aten.item.default or bool(
        unknown(graphs.value(node)) - unknown(inputs)
    )


def _autocast_of(node: Node) -> AbstractContextManager[Any]:
    if "wrap_with_autocast" not in str(node.target):
        return nullcontext()
    device, dtype, enabled = node.args[:3]
    on = next(x.device.type for n in node.all_input_nodes for x in tensors_in(graphs.value(n)))
    return torch.autocast(on, dtype, bool(enabled), False) if device else nullcontext()  # type: ignore[arg-type]

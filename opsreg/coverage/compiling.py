"""The run under Dynamo: graph breaks, and what the rewriting pass would do."""

import re
from traceback import FrameSummary
from typing import Any

import torch
from torch import nn

from opsreg import targets
from opsreg._torch import graphs, patches
from opsreg.coverage import estimates
from opsreg.coverage.eager import finding
from opsreg.coverage.rehearsal import Rehearsal
from opsreg.coverage.results import Finding
from opsreg.export.building import sources
from opsreg.lowering import rewriting
from opsreg.registry.call import Arguments, tensors_among
from opsreg.registry.entry import Entry


class Compilation(Rehearsal):
    def __init__(self, first: Rehearsal) -> None:
        super().__init__(first)
        self.findings: list[tuple[str, Finding]] = []
        self.uncompiled: set[tuple[str, str]] = set()
        """The op and line of each call that stays eager."""
        self._breaks: dict[Any, Finding] = {}
        self._in_graph = False

    def run(self, model: nn.Module, args: Any, *, train: bool) -> None:
        model, args = self.prepared(model, args, train=train)
        torch.compiler.reset()
        try:
            with (
                self.running(),
                patches.graph_breaks(self._note),
                self.stand_ins.mode,
                torch.set_grad_enabled(train),
            ):
                torch.compile(model, backend=self._backend)(*args)
        except Exception as error:
            reason = f"torch.compile fails with {sources.summary(error, 1)}"
            self.findings.append(("blockers", finding(sources.of_error(error), reason)))
        finally:
            torch.compiler.reset()
        self.findings += (("graph_breaks", one) for one in self._breaks.values())

    @torch.compiler.disable
    def run_op(self, entry: Entry, arguments: Arguments) -> Any:
        modes = {getattr(x, "fake_mode", None) for x in tensors_among(arguments).values()}
        if not self._in_graph and self.stand_ins.mode in modes:
            self.uncompiled.add((entry.name, sources.here().source))
        return super().run_op(entry, arguments)

    def _note(self, stack: list[FrameSummary], message: str) -> None:
        """Dynamo meets a break again in each frame around it, so a line counts once."""
        place = sources.of_frames(stack)
        title = message.strip().partition("\n")[0]
        reason = ": ".join(filter(None, (title, _first_sentence(message, "Explanation"))))
        one = finding(place, reason, _first_sentence(message, "Hint"), estimates.GRAPH_BREAK)
        self._breaks.setdefault((place.source, place.function), one)

    def _backend(self, module: torch.fx.GraphModule, _: Any) -> Any:
        self.findings += rewrites(module.graph, "compile")

        def run(*args: Any) -> Any:
            self._in_graph = True
            try:
                return module.forward(*args)
            finally:
                self._in_graph = False

        return run


def _first_sentence(message: str, label: str) -> str:
    found = re.search(rf"{label}: (.*?)(?:\.? *$|\. +(?=[A-Z]))", message, re.MULTILINE)
    return found[1] if found else ""


def rewrites(graph: torch.fx.Graph, mode: Any) -> list[tuple[str, Finding]]:
    found = []
    for one in sorted(rewriting.find(graph, mode), key=lambda one: one.before):
        reason = (
            f"{len(one.region)} operations from here are {one.entry.name}, which has {one.route}"
        )
        remedy = "compile with options=opsreg.rewriting(), and package with rewrite=True"
        place = sources.of_node(one.region[0])
        found.append(("rewrites", finding(place, reason, remedy, _saved_by(one))))
    return found


def _saved_by(rewrite: Any) -> float:
    """What passes between the operations need not be written and read. Views are not counted."""

    def held(nodes: Any) -> dict[int, int]:
        tensors = graphs.tensors_in([*map(graphs.value, nodes)])
        return {graphs.storage(x): estimates.size_of(x) for x in tensors}

    given = [x for node in rewrite.region for x in node.all_input_nodes if x not in rewrite.region]
    kept = held([*given, *rewrite.outputs])
    inner = [size for key, size in held(rewrite.region).items() if key not in kept]
    device = graphs.tensors_in(graphs.value(rewrite.outputs[0]))[0].device
    # Inductor would have fused most of them, so only the largest is taken to reach memory.
    return estimates.traffic_ms(2 * max(inner, default=0), estimates.card_of(targets.of(device)))

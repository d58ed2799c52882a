"""Runs a graph's plain nodes on fake tensors, to learn each one's term."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from opsreg import _torch
from opsreg._torch import graphs
from opsreg._torch.graphs import tensors_in
from opsreg.lowering.rewriting.terms import Term, Terms, plain

_NUMBERS = (int, float, torch.Size, torch.SymInt, torch.SymFloat, torch.SymBool)


class Modes(NamedTuple):
    grad: bool
    device_type: str
    autocast: torch.dtype | None

    @classmethod
    def now(cls, device_type: str) -> "Modes":
        on = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
        dtype = torch.get_autocast_dtype(device_type) if on else None
        return cls(torch.is_grad_enabled(), device_type, dtype)

    @contextmanager
    def restored(self) -> Iterator[None]:
        with torch.set_grad_enabled(self.grad), ExitStack() as stack:
            if self != Modes.now(self.device_type):
                enabled = self.autocast is not None
                stack.enter_context(torch.autocast(self.device_type, self.autocast, enabled))
            yield


class Reading:
    """Call it under the graph's fake mode."""

    def __init__(self, graph: Graph) -> None:
        self.terms = Terms()
        self.position = {node: n for n, node in enumerate(graph.nodes)}
        self.values: dict[Node, Any] = {}
        self.term: dict[Node, Term] = {}
        self.nodes: dict[Term, list[Node]] = defaultdict(list)
        self.modes: dict[Node, Modes] = {}
        """Of the plain nodes, which are the only ones that a rewrite may remove."""
        self._transposes: dict[Node, Tensor] = {}
        self._last_write: dict[int, int] = {}
        with graphs.following_modes() as obey, self.terms.tracing():
            for node in graph.nodes:
                if node.op != "output" and not obey(node):
                    self._read(node)
        self.unused: set[Node] = set()
        """Plain nodes whose results go nowhere."""
        for node in reversed(graph.nodes):
            is_pure = node in self.modes and node in self.term and self.term[node].op
            if is_pure and self.unused.issuperset(node.users):
                self.unused.add(node)

    def tensor(self, node: Node, transposed: bool) -> Tensor:
        if transposed and node not in self._transposes:
            with self.terms.tracing():
                self._transposes[node] = self.values[node].t()
        return self._transposes[node] if transposed else self.values[node]

    def is_written_after(self, node: Node, position: int) -> bool:
        storages = map(graphs.storage, tensors_in(graphs.value(node)))
        return any(self._last_write.get(storage, -1) > position for storage in storages)

    def _read(self, node: Node) -> None:
        expected = graphs.value(node)
        outputs = tensors_in(expected)
        writes = self.terms.writes
        result = self._run(node) if outputs else None
        same = result is not None and [*map(form, tensors_in(result))] == [*map(form, outputs)]
        if same and writes == self.terms.writes:
            self.modes[node] = Modes.now(outputs[0].device.type)
        else:
            self._note_writes(node, ran=result is not None)
            result = _torch.pytree.tree_map_only(Tensor, _stand_in, expected)
        self.values[node] = result
        if isinstance(result, Tensor):
            # Without gradients, a copy or a view is no longer the tensor that it came from.
            twins = self.nodes.get(self.terms.of(result), ())
            is_cut = self.terms.of(result).tracked and not torch.is_grad_enabled()
            if is_cut and twins and all(self.values[twin] is not result for twin in twins):
                self.terms.set_apart(result)
            self.term[node] = self.terms.of(result)
            self.nodes[self.term[node]].append(node)

    def _note_writes(self, node: Node, *, ran: bool) -> None:
        """Where it is unknown which inputs a node writes to, it may be any."""
        if _torch.is_operator(node.target):
            written = graphs.written(node.target, node.args, dict(node.kwargs))
        elif ran:
            written = [n for n in node.all_input_nodes if self._has_changed(n)]
        else:
            written = [] if is_number(node) else node.all_input_nodes
        for source in written:
            for x in tensors_in(graphs.value(source)):
                self._last_write[graphs.storage(x)] = self.position[node]
            for x in tensors_in(self.values.get(source)):
                self.terms.forget(x)

    def _has_changed(self, node: Node) -> bool:
        return node not in self.term or self.terms.of(self.values[node]) is not self.term[node]

    def _run(self, node: Node) -> Any:
        """The result of a call of torch's own, or None."""
        if node.op not in ("call_function", "call_method") or node.meta.get("unbacked_bindings"):
            return None
        if graphs.namespace(node.target) not in (None, "aten") or graphs.is_higher_order(
            node.target
        ):
            return None
        try:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), self.values.__getitem__)
            if node.op == "call_method":
                return getattr(args[0], node.target)(*args[1:], **kwargs)  # type: ignore[arg-type]
            return node.target(*args, **kwargs)  # type: ignore[operator]
        except Exception:  # Such a node is only left out of any match.
            return None


def is_number(node: Node) -> bool:
    leaves = _torch.pytree.tree_leaves(graphs.value(node))
    return all(isinstance(x, _NUMBERS) for x in leaves)


def form(x: Tensor) -> tuple[Any, ...]:
    return plain(x.shape), x.dtype


def _stand_in(x: Tensor) -> Any:
    if type(x) is not graphs.FakeTensor or x.layout != torch.strided:
        return None
    empty = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
    return empty.requires_grad_(x.requires_grad)

"""What packaging learns from the graphs that Inductor is about to lower."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from opsreg import _torch
from opsreg._torch import graphs, watching
from opsreg.export.building import sources


class Lowered:
    """It sees graphs after decomposition, so it finds an opaque op inside a reference too."""

    def __init__(self, symbols: Mapping[str, str], keeps_state: bool) -> None:
        self._symbols = symbols
        self._bytes: set[Any] = set()
        self._divisors: set[Any] = set()
        self.blockers: list[str] = []
        self.devices: set[str] = set()
        self.keeps_state = keeps_state
        """Whether the model writes to its own buffers."""
        self.reads_data = False
        self.epsilon = torch.finfo(torch.float64).eps
        """Of the lowest precision in use."""

    def read(self, graph: Graph) -> None:
        for node in graph.nodes:
            for target in (node.target, *node.args):  # An in-place op is an argument of a wrapper.
                if _torch.is_operator(target) and watching.is_opaque(target):
                    self.blockers.append(
                        f"{target.name()}, called at {sources.of_node(node).source}"
                    )
            self.reads_data |= _reads_data(node)
            if isinstance(size := graphs.value(node), torch.SymInt):
                self._divisors |= graphs.divisors(_torch.expression(size))
            for x in graphs.tensors_in(graphs.value(node)):
                sizes = (_torch.expression(n) if type(n) is not int else n for n in x.shape)
                self._bytes.add(math.prod(sizes, start=x.itemsize))
                self.devices.add(x.device.type)
                if x.is_floating_point() or x.is_complex():
                    is_tf32 = x.is_cuda and x.dtype == torch.float32 and _torch.tf32_enabled()
                    self.epsilon = max(
                        self.epsilon, 2**-10 if is_tf32 else torch.finfo(x.dtype).eps
                    )

    def divided_by(self, least: Mapping[str, int]) -> list[str]:
        """The sizes that must start at 1, as with all at their `least` a divisor would be 0.

        A model's `max(size, 1)` is no guard, since tracing takes each size for positive.
        """
        raised: dict[str, int] = {}
        inner_first = sorted(self._divisors, key=lambda d: (d.count_ops(), str(d)))
        for divisor in inner_first:
            names = self._names_in(divisor)
            if not set(names.values()) <= set(least):
                continue
            for name in (name for name in names.values() if least[name] == 0):
                if divisor.subs({s: raised.get(n, least[n]) for s, n in names.items()}) == 0:
                    raised[name] = 1
        return list(raised)

    def largest_bytes(self, sizes: Mapping[str, int]) -> int:
        """Of any one tensor. A size that depends on data counts as the largest input size."""

        def at(size: Any) -> int:
            names = self._names_in(size)
            unknown = max(sizes.values(), default=1)
            values = {symbol: sizes.get(name, unknown) for symbol, name in names.items()}
            try:
                return int(size.subs(values) if values else size)
            except (ZeroDivisionError, TypeError):
                return 0

        return max(map(at, self._bytes), default=0)

    def _names_in(self, size: Any) -> dict[Any, str]:
        """The manifest's name for each of its symbols, or "" for one that depends on data."""
        symbols = sorted(getattr(size, "free_symbols", ()), key=str)
        return {symbol: self._symbols.get(str(symbol), "") for symbol in symbols}


def _reads_data(node: Node) -> bool:
    if graphs.is_higher_order(node.target):
        return node.target.name() in ("cond", "while_loop")  # type: ignore[union-attr]
    is_item = node.target is torch.ops.aten._local_scalar_dense.default
    return is_item or bool(node.meta.get("unbacked_bindings"))

"""Reads the graph of a file of `torch.export.save`, without running anything that it holds.

`torch.export.load` would unpickle parts of the file, and evaluate its sizes as Python.
"""

import ast
import functools
import math
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from opsreg._torch import watching

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Integer": int,
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Pow": lambda base, power: math.prod([base] * range(9).index(power)),
    "Max": lambda *sizes: functools.reduce(torch.sym_max, sizes),
    "Min": lambda *sizes: functools.reduce(torch.sym_min, sizes),
}


@dataclass(frozen=True)
class Uncalled:
    """Stands for a target that is not safe to call, or that is not registered here."""

    __name__ = "uncalled"
    name: str
    is_opaque: bool

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(self.name)


@dataclass(frozen=True)
class Unread:
    """Stands for an argument of a kind that is not read."""

    kind: str


def graph(
    program: dict[str, Any],
    is_trusted: Callable[[str], bool],
    place: Callable[[str], torch.device] = lambda _: torch.device("cpu"),
    sizes: Mapping[str, Any] | None = None,
) -> Graph:
    """With fake CPU tensors as its nodes' `val`. A subgraph is an argument of its node.

    The output node's `symbols` gives each symbol's name in the file.

    Args:
        place: from a type of device that an argument names, to the device that it is given.
        sizes: for some symbols, a "min" that is exact.
    """
    from torch._export.serde.schema import SCHEMA_VERSION

    if (major := program["schema_version"]["major"]) != SCHEMA_VERSION[0]:
        raise ValueError(f"its schema is version {major}, but torch reads {SCHEMA_VERSION[0]}")
    reader = _Reader(program, is_trusted, place, sizes or {})
    with reader.mode:
        read = reader.graph(program["graph_module"]["graph"])
    read.output_node().meta["symbols"] = reader.names
    return read


def dtype_of(code: int) -> torch.dtype:
    from torch._export.serde import serialize

    return serialize._SERIALIZE_TO_TORCH_DTYPE[code]


class _Reader:
    def __init__(
        self,
        program: dict[str, Any],
        is_trusted: Callable[[str], bool],
        place: Callable[[str], torch.device],
        sizes: Mapping[str, Any],
    ) -> None:
        self.mode, self._is_trusted, self._place = watching.fake_mode(), is_trusted, place
        self._ranges, self._sizes = program["range_constraints"], sizes
        self._symbols: dict[str, Any] = {}
        self.names: dict[str, str] = {}

    def graph(self, data: dict[str, Any]) -> Graph:
        graph, nodes = Graph(), dict[str, Node]()

        def define(node: Node, argument: dict[str, Any]) -> Any:
            """Gives the node its value and its name in the file, and a list's items nodes."""
            ((kind, x),) = argument.items()
            if isinstance(x, list):
                node.meta["val"] = [
                    define(graph.call_function(operator.getitem, (node, n)), one)
                    for n, one in enumerate(x if kind == "" else ({kind[:-1]: one} for one in x))
                ]
            elif kind == "as_tensor":
                nodes[x["name"]] = node
                node.meta["val"] = self._tensor(data["tensor_values"][x["name"]])
            elif kind.startswith("as_sym_") and "as_name" in x:
                nodes[x["as_name"]], size = node, data["sym_int_values"].get(x["as_name"])
                node.meta["val"] = 1.0 if size is None else self._size(size)
            return node.meta.get("val")

        for argument in data["inputs"]:
            node = graph.placeholder("input")
            if define(node, argument) is None:
                node.meta["val"] = self._argument(argument, nodes)
        for call in data["nodes"]:
            given = [(x, self._argument(x["arg"], nodes)) for x in call["inputs"]]
            args = tuple(value for x, value in given if x.get("kind") != 2)
            kwargs = {x["name"]: value for x, value in given if x.get("kind") == 2}
            node = graph.call_function(self._target(call["target"]), args, kwargs)
            node.meta["one_result"] = len(call["outputs"]) == 1
            node.meta["stack_trace"] = str(call["metadata"].get("stack_trace", ""))
            modules = (x.split(",") for x in call["metadata"].get("nn_module_stack", "").split(";"))
            node.meta["nn_module_stack"] = {x[0]: (x[1], "") for x in modules if len(x) > 1}
            define(node, call["outputs"][0] if len(call["outputs"]) == 1 else {"": call["outputs"]})
        graph.output([self._argument(x, nodes) for x in data["outputs"]])
        return graph

    def _target(self, text: str) -> Any:
        parts = re.fullmatch(r"torch\.ops\.(\w+)\.(\w+)(?:\.(\w+))?", text)
        if parts is None or parts[3] is None:
            return Uncalled(text, False)
        name = f"{parts[1]}::{parts[2]}"
        if not torch._C._dispatch_has_kernel(name + f".{parts[3]}".removesuffix(".default")):
            return Uncalled(name, parts[1] != "aten")
        found = getattr(getattr(getattr(torch.ops, parts[1]), parts[2]), parts[3])
        takes_tensors = any("Tensor" in str(a.type) for a in found._schema.arguments)
        if (parts[1] == "aten" and (takes_tensors or "file" not in name)) or self._is_trusted(name):
            return found
        return Uncalled(name, watching.is_opaque(found))

    def _argument(self, argument: dict[str, Any], nodes: dict[str, Node]) -> Any:
        from torch._export.serde import serialize

        ((kind, x),) = argument.items()
        if isinstance(x, list):
            item = kind.removesuffix("s").replace("_list", "s")
            return [self._argument({item: one}, nodes) for one in x]
        if kind.startswith(("as_sym_", "as_optional_")):
            return self._argument(x, nodes)
        readers: dict[str, Callable[[], Any]] = {
            "as_tensor": lambda: nodes[x["name"]],
            "as_name": lambda: nodes[x],
            "as_int": lambda: int(x),
            "as_float": lambda: float(x),
            "as_bool": lambda: bool(x),
            "as_string": lambda: str(x),
            "as_device": lambda: self._place(x["type"]),
            "as_none": lambda: None,
            "as_complex": lambda: complex(float(x["real"]), float(x["imag"])),
            "as_graph": lambda: self.graph(x["graph"]),
            "as_scalar_type": lambda: dtype_of(x),
            "as_layout": lambda: serialize._SERIALIZE_TO_TORCH_LAYOUT[x],
            "as_memory_format": lambda: serialize._SERIALIZE_TO_TORCH_MEMORY_FORMAT[x],
        }
        return readers.get(kind, lambda: Unread(kind))()

    def _tensor(self, meta: dict[str, Any]) -> torch.Tensor:
        sizes, strides = ([self._size(x) for x in meta[key]] for key in ("sizes", "strides"))
        dtype = dtype_of(meta["dtype"])
        return torch.empty_strided(sizes, strides, dtype=dtype)

    def _size(self, size: dict[str, Any]) -> Any:
        if "as_int" in size:
            return int(size["as_int"])
        tree = ast.parse(size["as_expr"]["expr_str"], mode="eval").body
        hint = (size["as_expr"].get("hint") or {}).get("as_int")

        def symbol(name: str) -> Any:
            if name not in self._symbols:
                # A symbol is first met as an input's size, which is linear in it.
                at_0, at_1 = (_evaluated(tree, lambda _, n=n: n) for n in (0, 1))  # type: ignore[misc]
                example = None if hint is None or at_0 == at_1 else (hint - at_0) // (at_1 - at_0)
                self._symbols[name] = self._symbol(name, example)
            return self._symbols[name]

        try:
            return _evaluated(tree, symbol)
        except (KeyError, ValueError, ZeroDivisionError):
            return self._symbol("", hint)  # Nothing is proven of it.

    def _symbol(self, name: str, example: int | None) -> Any:
        from torch._dynamo.source import ConstantSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic
        from torch.utils._sympy.numbers import int_oo
        from torch.utils._sympy.value_ranges import ValueRanges

        shape_env: Any = self.mode.shape_env
        if example is None:
            size = shape_env.create_unbacked_symint()
        else:
            source = ConstantSource(f"size{len(shape_env.var_to_range)}")
            symbol = shape_env.create_unspecified_symbol(example, source, DimDynamic.DYNAMIC)
            size = shape_env.create_symintnode(symbol, hint=example)
        self.names[str(size.node.expr)] = name
        known = self._ranges.get(name, {})
        low, high = known.get("min_val") or 0, known.get("max_val")
        # Stock export records a lower bound of 2 for a size that it accepts from 0.
        low = self._sizes[name]["min"] if name in self._sizes else 0 if low == 2 else low
        bounds = ValueRanges(low, int_oo if high is None else high)
        shape_env.var_to_range[size.node.expr] = bounds
        return size


def _evaluated(tree: Any, symbol: Callable[[str], Any]) -> Any:
    """Of sympy's `srepr` of an integer expression."""
    if not isinstance(tree, ast.Call):
        return int(ast.literal_eval(tree))
    name = getattr(tree.func, "id", "")
    if name == "Symbol":
        return symbol(ast.literal_eval(tree.args[0]))
    return _ARITHMETIC[name](*(_evaluated(x, symbol) for x in tree.args))

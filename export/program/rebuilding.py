"""Makes a module of a saved program, which can then be traced for another device."""

import inspect
import json
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph

from opsreg import _torch
from opsreg._torch import graphs
from opsreg.errors import ArgumentError
from opsreg.export.program import interpreting

_HELD = "parameter", "buffer", "tensor_constant"


class Rebuilt:
    def __init__(self, program: dict[str, Any], graph: Graph) -> None:
        self._graph, self._guards = graph, program.get("guards_code", [])
        module = program["graph_module"]
        self._specs, self._results = (
            [next(iter(spec.items())) for spec in module["signature"][key]]
            for key in ("input_specs", "output_specs")
        )
        call = module["module_call_graph"][0]["signature"]
        self._takes, self._gives = (json.loads(call[key])[1] for key in ("in_spec", "out_spec"))
        self._names = call["forward_arg_names"]
        for kind, _ in self._specs:
            if kind not in (*_HELD, "user_input", "constant_input"):
                raise ArgumentError(f"the program takes a {kind}; package the model itself")
        given = zip(self._specs, graph.find_nodes(op="placeholder"), strict=True)
        self.inputs = [graphs.value(node) for (kind, _), node in given if kind not in _HELD]
        """Fake tensors and constants, flattened."""

    def arguments(self, leaves: Sequence[Any]) -> tuple[Any, ...]:
        """Keyword arguments come last, as positional ones."""
        args, kwargs = _nested(self._takes, iter(leaves))
        return (*args, *kwargs.values())

    def module(
        self, tensors: Mapping[str, Tensor], place: Callable[[str], torch.device]
    ) -> nn.Module:
        run = interpreting.Interpreter(place).run

        def forward(module: nn.Module, *args: Any) -> Any:
            given = _torch.pytree.tree_leaves(args)
            self._assume(given, dict(zip(self._names, args, strict=True)))
            rest = iter(given)
            inputs = {
                _name(kind, spec): operator.attrgetter(spec[f"{kind}_name"])(module)
                if kind in _HELD
                else next(rest)
                for kind, spec in self._specs
            }
            return self._returned(run(self._graph, *inputs.values()), inputs)

        kind = inspect.Parameter.POSITIONAL_ONLY
        names = (inspect.Parameter(name, kind) for name in ("_module", *self._names))
        forward.__signature__ = inspect.Signature(list(names))  # type: ignore[attr-defined]
        module = type("Program", (nn.Module,), {"forward": forward})()
        parameters: dict[Any, nn.Parameter] = {}
        for held, spec in (one for one in self._specs if one[0] in _HELD):
            owner, name = _owner(module, spec[f"{held}_name"])
            x = tensors[spec[f"{held}_name"]]
            if held == "parameter":
                tie = graphs.storage(x), x.storage_offset(), x.shape, x.stride()
                owner.register_parameter(name, parameters.setdefault(tie, nn.Parameter(x, False)))
            else:
                owner.register_buffer(name, x, persistent=spec.get("persistent", False))
        return module

    def _assume(self, given: Sequence[Any], by_name: Mapping[str, Any]) -> None:
        """Tests what the first trace assumed of the sizes, so that the second assumes it too."""
        pairs = (pair for pair in zip(self.inputs, given, strict=True) if torch.is_tensor(pair[0]))
        axes = [
            (old, new)
            for before, now in pairs
            for old, new in zip(before.shape, now.shape, strict=True)
            if isinstance(old, torch.SymInt)
        ]
        values: dict[Any, Any] = {}
        for old, new in sorted(axes, key=lambda axis: not _torch.expression(axis[0]).is_Symbol):
            terms = _torch.expression(old).as_coefficients_dict()
            known = sum(int(f) * (1 if s == 1 else values.get(s, 0)) for s, f in terms.items())
            if unknown := [s for s in terms if s != 1 and s not in values]:
                (symbol,) = unknown
                factor, span = int(terms[symbol]), _torch.size_ranges(old)[symbol]
                _require(new >= known + factor * int(span.lower))
                _require(span.upper > 2**62 or new <= known + factor * int(span.upper))
                _require((new - known) % factor == 0)
                values[symbol] = (new - known) // factor
            else:
                _require(new == known)
        for code in self._guards:
            _require(interpreting.guard(code, by_name))

    def _returned(self, results: Sequence[Any], inputs: Mapping[str, Any]) -> Any:
        """A program that was decomposed returns what it would have written in place."""
        leaves = []
        for (kind, spec), x in zip(self._results, results, strict=True):
            if kind == "user_output":
                leaves.append(x)
            else:
                written = kind.removesuffix("_mutation")
                inputs[spec[f"{written}_name"] + ("" if written == "user_input" else ".")].copy_(x)
        return _nested(self._gives, iter(leaves))


def _name(kind: str, spec: dict[str, Any]) -> str:
    """A weight's ends in a dot, which no argument's does."""
    if kind in _HELD:
        return spec[f"{kind}_name"] + "."
    if kind == "user_input" and "as_tensor" not in spec["arg"]:
        return str(id(spec))
    return spec["name"] if kind == "constant_input" else spec["arg"]["as_tensor"]["name"]


def _require(holds: Any) -> None:
    if not holds:
        raise ArgumentError("the sizes are not among those that the program was traced for")


def _owner(module: nn.Module, name: str) -> tuple[nn.Module, str]:
    if not re.fullmatch(r"[\w./: -]+", name):  # Torch writes it into code.
        raise ValueError(f"it names a weight {name!r}")
    *path, last = name.split(".")
    for part in path:
        if not hasattr(module, part):
            module.add_module(part, nn.Module())
        module = module.get_submodule(part)
    return module, last


def _nested(spec: dict[str, Any], leaves: Iterator[Any]) -> Any:
    """A container of the user's own class becomes a dict, or a tuple if it has no keys."""
    if spec["type"] is None:
        return next(leaves)
    items = [_nested(child, leaves) for child in spec["children_spec"]]
    context = spec["context"]
    keys = json.loads(context) if isinstance(context, str) and context[:1] == "[" else None
    if keys and isinstance(keys[0], list):  # A dataclass: its fields, then those that are None.
        keys = keys[0]
    if keys is not None and len(keys) == len(items):
        return dict(zip(keys, items, strict=True))
    return items if spec["type"] == "builtins.list" else tuple(items)

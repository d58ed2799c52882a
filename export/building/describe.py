"""Writes down an exported program's manifest."""

import platform
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from opsreg import _torch
from opsreg._torch import graphs, packages
from opsreg.errors import PackageError
from opsreg.export.building import inferring, parts
from opsreg.export.building.forms import is_integer
from opsreg.export.building.roles import overridden, role_of
from opsreg.export.manifest import FORMAT, Input, Manifest, Output, Shape, Weight, machine
from opsreg.export.manifest.conditions import Condition
from opsreg.export.manifest.sizes import Size
from opsreg.registry.call import dtype_name


def symbols_of(program: ExportedProgram) -> dict[str, str]:
    """For each of torch's symbols in the inputs' sizes, its `Dim`'s name or else its axis's."""
    axes: list[tuple[str, Any]] = [
        (f"{name}.shape[{axis}]", size)
        for name, x in user_inputs(program).items()
        if isinstance(x, Tensor)
        for axis, size in enumerate(x.shape)
        if isinstance(size, torch.SymInt)
    ]
    names: dict[str, str] = {}
    for axis, size in sorted(axes, key=lambda one: not _torch.expression(one[1]).is_Symbol):
        for symbol, declared in packages.dim_names(size).items():
            bare = [axis] if _torch.expression(size).is_Symbol else []
            free = (name for name in (*declared, *bare, symbol) if name not in names.values())
            names.setdefault(symbol, next(free, symbol))
    return names


def user_inputs(program: ExportedProgram) -> dict[str, Any]:
    """Fake tensors, and constants."""
    values = {node.name: graphs.value(node) for node in program.graph.nodes}
    specs = (s.arg for s in program.graph_signature.input_specs if s.kind.name == "USER_INPUT")
    return {s.name: getattr(s, "value", values.get(s.name)) for s in specs}


def describe(program: ExportedProgram, roles: Mapping[str, str], args: Any = ()) -> Manifest:
    """All that is known before compiling."""
    own_roles, keys = parts.named(program, args)
    roles = {**own_roles, **roles}
    symbols, given = symbols_of(program), user_inputs(program)
    written = packages.written_inputs(program)
    inputs = [_input(name, x, name in written, symbols) for name, x in given.items()]
    shapes = {item.name: item.shape for item in inputs}
    integers = [name for name, x in given.items() if is_integer(x)]
    rules = inferring.pruned(overridden(inferring.infer(program, symbols), roles, shapes, integers))
    said = {name: roles.get(name) or role_of(name, rules, shapes) for name in integers}

    keyed = (name for name in own_roles if name in keys)
    remainders = (given[name].shape[0] % len(keys[name]) == 0 for name in keyed)
    open_ones = (_torch.expression(x) for x in remainders if not _torch.is_known(x))
    guards = dict.fromkeys([*packages.guards(program), *open_ones])

    tensors = graphs.tensors_in([graphs.value(node) for node in program.graph.nodes])
    gpu = next((x.device for x in tensors if x.device.type == "cuda"), None)
    known = {str(symbol): r for symbol, r in program.range_constraints.items()}
    return Manifest(
        format=FORMAT,
        torch_version=str(torch.__version__),
        processor=platform.machine(),
        cpu_capability=torch.backends.cpu.get_cpu_capability(),
        gpu=None if gpu is None else machine.gpu_name(gpu),
        inputs=tuple(replace(x, role=said.get(x.name), keys=keys.get(x.name, ())) for x in inputs),
        ranges={name: _range(known.get(symbol)) for symbol, name in symbols.items()},
        outputs=_outputs(program, symbols),
        conditions=tuple(Condition.of(guard, symbols) for guard in guards),
        rules=tuple(rules),
        weights=_weights(program),
    )


def _range(known: Any) -> tuple[int, int | None]:
    if known is None:
        return 0, None
    return int(max(known.lower, 0)), int(known.upper) if known.upper < 2**62 else None


def _shape(x: Tensor, symbols: Mapping[str, str]) -> Shape:
    return tuple(Size.of(size, symbols) for size in x.shape)


def _input(name: str, example: Any, written: bool, symbols: Mapping[str, str]) -> Input:
    if isinstance(example, Tensor):
        shape = _shape(example, symbols)
        return Input(name, dtype_name(example.dtype), example.device.type, shape, written)
    if not isinstance(example, bool | int | float | str | None):
        raise PackageError(
            f"the input {name} is a dynamic {type(example).__name__}, which a package cannot take; "
            "make it a constant, or take it from a tensor's size"
        )
    return Input(name, value=example)


def _outputs(program: ExportedProgram, symbols: Mapping[str, str]) -> tuple[Output, ...]:
    """Named by their keys, or else `output`, `output_0` and so on."""
    values = {node.name: graphs.value(node) for node in program.graph.nodes}
    specs = (s.arg for s in program.graph_signature.output_specs if s.kind.name == "USER_OUTPUT")
    results = [values.get(spec.name) for spec in specs]
    tree = _torch.pytree.tree_unflatten(range(len(results)), program.call_spec.out_spec)
    outputs: dict[str, Output] = {}
    for keys, index in _torch.pytree.tree_leaves_with_path(tree):
        name = "_".join(re.findall(r"\w+", _torch.pytree.keystr(keys)))
        name = name if name[:1].isalpha() else f"output_{name}".removesuffix("_")
        while name in outputs:
            name += "_"
        x = results[index]
        is_tensor = isinstance(x, Tensor)
        kind = (dtype_name(x.dtype), _shape(x, symbols)) if is_tensor else (None, ())  # type: ignore[union-attr]
        outputs[name] = Output(name, *kind)
    return tuple(outputs.values())


def _weights(program: ExportedProgram) -> tuple[Weight, ...]:
    used = {node.name for node in program.graph.find_nodes(op="placeholder") if node.users}
    read = {s.target for s in program.graph_signature.input_specs if s.arg.name in used}
    firsts: dict[Any, str] = {}
    weights = []
    for name, x in program.state_dict.items():
        place = graphs.storage(x), x.storage_offset(), x.shape, x.stride()
        tied_to = firsts.get(place)
        firsts.setdefault(place, name)
        layout = dtype_name(x.dtype), tuple(x.shape), x.stride()
        weights.append(Weight(name, *layout, name in read, tied_to))
    return tuple(weights)

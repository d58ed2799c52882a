"""Builds a package."""

import json
import os
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from opsreg import _torch
from opsreg._torch import graphs, packages
from opsreg.errors import OpsregError, PackageError
from opsreg.export.building import freezing, parts, sources
from opsreg.export.building.describe import describe, symbols_of, user_inputs
from opsreg.export.building.lowered import Lowered
from opsreg.export.building.tracing import LARGEST_SIZE, examples, for_inference, trace
from opsreg.export.building.verify import Verifier
from opsreg.export.manifest import Manifest, Route, archive
from opsreg.export.runtime.table import Room
from opsreg.export.runtime.updates import Updates
from opsreg.lowering import dispatch, rewriting
from opsreg.registry.call import Arguments
from opsreg.registry.entry import Entry

_ONLY_IN_PYTHON = {"prims", "inductor", "inductor_prims"}


def package(
    model: nn.Module,
    args: tuple[Any, ...],
    path: str | os.PathLike[str],
    *,
    dynamic_shapes: Any = None,
    rewrite: bool = False,
    roles: Mapping[str, str] | None = None,
    verify: bool = True,
    embed_tables: bool | None = None,
) -> Path:
    """Compiles `model` for inference on the device of `args`, and writes it to `path`.

    The model is traced in evaluation mode. On failure `path` stays as it was.

    Args:
        dynamic_shapes: `torch.export`'s. Without it the package takes only the example's sizes.
        rewrite: puts ops in place of their formulas, as `opsreg.rewriting` does.
        roles: overrides what is inferred of integer inputs, by name: "offsets of x",
            "lengths of x", "ids below 1000" or "unchecked".
        verify: whether to compare the package with the model at the ends of its ranges.
        embed_tables: whether the compiled code holds the dynamic tables' rows, as stock PyTorch
            needs. Our loaders then have them twice. By default it does, unless a table is tiered.
    """
    path = Path(path)
    with archive.replacing(path) as built, for_inference(model):
        tables = freezing.snapshots(model, embed_tables)
        with freezing.frozen(model, tables) as resizable:
            program = trace(model, args, dynamic_shapes)
        _torch.cap_sizes(program, LARGEST_SIZE)
        manifest, state = describe(program, roles or {}, args), _written_state(program)
        lowered = Lowered(symbols_of(program), keeps_state=bool(state))
        if rewrite:
            rewriting.rewrite(program.graph, "export")
            program.graph_module.recompile()
        with _restoring(state):
            routes = _compile(program, built, lowered, resizable)
        manifest, budget = _with_tables(manifest, built, tables), _budget_of(tables)
        del tables, resizable, program  # Verifying loads the tables again.
        _refuse_python_fallbacks(built)
        capturable = _is_capturable(manifest, lowered)
        manifest = replace(manifest, routes=routes, capturable=capturable, epsilon=lowered.epsilon)
        manifest = _without_zero_divisors(manifest, lowered)
        if verify:
            with parts.nesting(model, args):
                manifest = _verified(manifest, lowered, model, examples(args), built, state, budget)
        archive.seal(built, manifest.as_json())
    return path


def _with_tables(manifest: Manifest, path: Path, snapshots: list[freezing.Snapshot]) -> Manifest:
    tables = tuple(freezing.stored(path, number, x) for number, x in enumerate(snapshots))
    prefixes = tuple(prefix for table in tables for prefix in table.prefixes)
    weights = tuple(w for w in manifest.weights if not w.name.startswith(prefixes))
    return replace(manifest, tables=tables, weights=weights)


def _budget_of(tables: list[freezing.Snapshot]) -> float | None:
    """Tables that are tiered in training would not fit whole in the package that is verified."""
    budgets = [table.gpu_budget for table in tables if table.gpu_budget is not None]
    return sum(budgets) if budgets else None


def _compile(
    program: ExportedProgram, path: Path, lowered: Lowered, resizable: list[Tensor]
) -> tuple[Route, ...]:
    routes: set[Route] = set()

    def watch(entry: Entry, arguments: Arguments) -> Any:
        if _torch.tracer_records():
            decision = dispatch.explain(entry, arguments, None, "export")
            reason = "; ".join([decision.reason, *map(str, decision.objections)])
            routes.add(Route(decision.op, decision.route, reason))
        return dispatch.routed(entry, arguments)

    def inspect(graph: torch.fx.Graph) -> None:
        lowered.read(graph)
        packages.index_as_they_are(graph, resizable)
        if lowered.blockers:
            raise _refusal(lowered.blockers)

    try:
        with _torch.inspecting_lowered_graphs(inspect), dispatch.watched(watch):
            packages.compile_package(program, path)
    except OpsregError:
        raise
    except Exception as error:
        if lowered.blockers:
            raise _refusal(lowered.blockers) from None
        cause = sources.summary(error) + _on_empty_examples(program)
        raise PackageError(f"the model cannot be compiled: {cause}") from error
    return tuple(sorted(routes))


def _on_empty_examples(program: ExportedProgram) -> str:
    given = {name: x for name, x in user_inputs(program).items() if isinstance(x, Tensor)}
    empty = [name for name, x in given.items() if 0 in map(_torch.example_size, x.shape)]
    advice = ", and Inductor fails on some empty examples; give one of a typical size"
    return f"\nThe example's {empty[0]} is empty{advice}" if empty else ""


def _without_zero_divisors(manifest: Manifest, lowered: Lowered) -> Manifest:
    """On torch 2.11 a division of sizes by 0 would kill the server's process."""
    ranges = dict(manifest.ranges)
    for symbol in lowered.divided_by({symbol: low for symbol, (low, _) in ranges.items()}):
        ranges[symbol] = 1, ranges[symbol][1]
        warnings.warn(f"the package needs {symbol} >= 1: it divides by that size", stacklevel=3)
    return replace(manifest, ranges=ranges)


def _is_capturable(manifest: Manifest, lowered: Lowered) -> bool:
    shapes = [x.shape for x in manifest.inputs] + [x.shape for x in manifest.outputs]
    is_linear = not any(None in shape for shape in shapes)
    return is_linear and len(lowered.devices) == 1 and not lowered.reads_data


def _written_state(program: ExportedProgram) -> list[Tensor]:
    written, held = packages.written_inputs(program), program.state_dict | program.constants
    specs = (s for s in program.graph_signature.input_specs if s.arg.name in written)
    return graphs.tensors_in([held[spec.target] for spec in specs if spec.target])


@contextmanager
def _restoring(state: list[Tensor]) -> Iterator[None]:
    before = [x.clone() for x in state]
    try:
        yield
    finally:
        for x, old in zip(state, before, strict=True):
            x.copy_(old)


def _verified(
    manifest: Manifest,
    lowered: Lowered,
    model: nn.Module,
    args: tuple[Any, ...],
    path: Path,
    state: list[Tensor],
    gpu_budget: float | None,
) -> Manifest:
    leaves, structure = _torch.pytree.tree_flatten(args)
    example = graphs.tensors_in(leaves)
    gpus = sorted({x.device.index for x in (*example, *model.parameters()) if x.is_cuda})
    device = torch.device("cuda", gpus[0]) if gpus else torch.device("cpu")

    def load() -> tuple[Any, Updates]:
        loader = packages.loader(path, gpus[0] if gpus else -1)
        return loader, Updates(manifest, loader, path, Room(device, gpu_budget=gpu_budget))

    first = load()

    def eager(tensors: list[Tensor]) -> list[Any]:
        given = iter(tensors)
        flat = [next(given) if isinstance(x, Tensor) else x for x in leaves]
        with _restoring(state):
            results = model(*_torch.pytree.tree_unflatten(flat, structure))
            return [
                x.clone() if torch.is_tensor(x) else x for x in _torch.pytree.tree_leaves(results)
            ]

    def built(tensors: list[Tensor]) -> list[Any]:
        loader, _tables = load() if state else first
        return loader.run(tensors)

    with torch.random.fork_rng(gpus):
        return Verifier(manifest, lowered, example, eager, built).verified()


def _refuse_python_fallbacks(path: Path) -> None:
    """Inductor may yet have left one of its own ops to be looked up by name at run time."""
    with zipfile.ZipFile(path) as built:
        for name in built.namelist():
            if name.endswith("wrapper.json"):
                called = [item["node"]["target"] for item in json.loads(built.read(name))["nodes"]]
                if blockers := [op for op in called if op.split("::")[0] in _ONLY_IN_PYTHON]:
                    raise _refusal(blockers)


def _refusal(blockers: list[str]) -> PackageError:
    listed = "".join(f"\n  {blocker}" for blocker in dict.fromkeys(blockers))
    return PackageError(
        f"the package would need Python or another library to run:{listed}\n"
        "Declare each with @opsreg.op, whose reference or Triton kernel is compiled in."
    )

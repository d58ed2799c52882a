"""Checks of a route under `torch.compile`, `torch.export` and Triton's compiler."""

import io
import re
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from opsreg import _torch, targets
from opsreg._torch import backends
from opsreg._torch.graphs import tensors_in
from opsreg.declare import pin
from opsreg.export import load, package
from opsreg.kernels.jagged.spoil import spoil_kernel
from opsreg.lowering import observed
from opsreg.lowering.validation import checked, fake_outputs
from opsreg.registry import lists
from opsreg.registry.call import Arguments, is_float8, tensors_among
from opsreg.registry.entry import REFERENCE
from opsreg.registry.symbolic import span
from opsreg.testing import races, simulation
from opsreg.testing.accuracy import NotRun, require
from opsreg.testing.addresses import GRID_LIMIT
from opsreg.testing.trial import Trial

BUILD_TARGETS = ("sm80", "sm90", "sm100")


def opcheck(trial: Trial) -> None:
    """`torch.library.opcheck` accepts the op."""
    args, given = observed.as_passed(trial.entry, trial.leaves(trial.arguments()))
    # Its schema and fake tests compare ordinary operations, which cannot see into a launch.
    tests = ["test_autograd_registration", "test_faketensor"]
    results = fake_outputs(trial.entry, trial.arguments())
    if not any(is_float8(x.dtype) for x in tensors_in((args, given, results))):
        tests += ["test_schema", "test_aot_dispatch_dynamic"]  # These do arithmetic on them.
    with pin(REFERENCE), checked(False):
        torch.library.opcheck(trial.op._overload, tuple(args), given, test_utils=tests)


def traces(trial: Trial) -> None:
    """Forward and backward trace whole, with kernels inlined and any number of sequences."""
    graphs: list[torch.fx.Graph] = []
    with _as_on_gpu(trial):
        _assert_compiles(trial, backends.collecting(graphs))
    if obstacle := trial.obstacle(trial.arguments()):
        raise NotRun(f"it compiles, but as an opaque call, since {obstacle.reason}")
    for node in (node for graph in graphs for node in graph.nodes):
        namespace = getattr(node.target, "namespace", "aten")
        require(namespace in ("aten", "prims", "higher_order"), f"{node.target} stays opaque")
    launches = [launch for graph in graphs for launch in _torch.triton_launches(graph)]
    own = [name for name, *_ in launches if name != spoil_kernel.__name__]
    require(own or not trial.must_launch, "no Triton launch is in the graph")
    for name, grid, written in launches:
        for argument, source in written.items():
            is_empty = span(source.meta["val"].numel())[1] == 0
            require(
                source.op != "placeholder" or trial.entry.mutates or is_empty,
                f"Inductor takes {name} to write its input {argument}, and will copy it",
            )
        for size in grid[1:]:
            require(
                not _torch.can_exceed(size, GRID_LIMIT),
                f"an axis of {name}'s grid other than the first can pass {GRID_LIMIT}",
            )


def compiles(trial: Trial) -> None:
    """Inductor compiles forward and backward with no graph break, and the results are accurate."""
    _assert_compiles(trial, "inductor")


def schedules(trial: Trial) -> None:
    """Inductor can write the reference in Triton, which splits loops otherwise than for a CPU."""
    with backends.writing_triton([]) as backend:
        _assert_compiles(trial, backend)


def exports(trial: Trial) -> None:
    """Export keeps the op as one node, which gives the same results after saving and loading."""
    _require_packageable(trial)
    file = io.BytesIO()
    with pin(trial.route, trial.op), _as_on_gpu(trial), torch.no_grad():
        program = torch.export.export(_Calling(trial), (tensors_among(trial.arguments()),))
    torch.export.save(program, file)
    file.seek(0)
    program = torch.export.load(file)
    nodes = [node.target for node in program.graph.nodes if _torch.is_operator(node.target)]
    nodes = [node for node in nodes if not re.search("sym_|_assert_", node.name())]
    require(nodes == [trial.op._overload], f"the exported graph holds {nodes}")
    with trial.routed():
        _assert_model_accurate(trial, program.module())


def packages(trial: Trial) -> None:
    """The route goes into a package that needs no Python, and that is accurate."""
    _require_packageable(trial)
    tensors = tensors_among(trial.arguments())
    varying = _jagged_names(trial) | {n for n, x in tensors.items() if not x.is_floating_point()}
    auto = {0: torch.export.Dim.AUTO}
    shapes = {
        n: auto if trial.entry.jagged and n in varying and x.ndim else None
        for n, x in tensors.items()
    }
    with tempfile.TemporaryDirectory() as folder:
        with pin(trial.route, trial.op):
            path = package(
                _Calling(trial), (tensors,), f"{folder}/op.pt2", dynamic_shapes=(shapes,)
            )
        _assert_model_accurate(replace(trial, inference=True), load(path))


def _require_packageable(trial: Trial) -> None:
    if obstacle := replace(trial, inference=True).obstacle(trial.arguments()):
        raise NotRun(f"a package takes the next route, since {obstacle.reason}")


def builds(trial: Trial) -> None:
    """Triton compiles the kernels for each architecture, within its shared memory and race-free."""
    arguments = trial.arguments()
    if not sum(build(trial, arguments, name) for name in BUILD_TARGETS):
        raise NotRun("it launches no Triton kernel")


def build(trial: Trial, arguments: Arguments, name: str) -> int:
    """Gives the number of launches."""
    target = targets.named(name)
    if not trial.accepts(arguments, target=target):
        return 0
    with pin(trial.route, trial.op), simulation.built_for(name) as binaries:
        trial.evaluate(trial.call, arguments)
    for binary in binaries:
        require(
            binary.metadata.shared <= target.shared_memory,
            f"{binary.name} needs {binary.metadata.shared} bytes of shared memory, "
            f"and {name} has {target.shared_memory}",
        )
        races.require_none(binary)
    return len(binaries)


class _Calling(torch.nn.Module):
    """The op as a model of its tensors, with the sample's other arguments as constants."""

    def __init__(self, trial: Trial) -> None:
        super().__init__()
        self.op, arguments = trial.op, trial.arguments()
        self.keys = lists.nested({k: k if torch.is_tensor(x) else x for k, x in arguments.items()})
        self.tensors = [name for name in trial.entry.tensors if arguments[name] is not None]

    def forward(self, tensors: dict[str, torch.Tensor]) -> Any:
        def given(key: Any) -> Any:
            return [*map(given, key)] if isinstance(key, list) else key and tensors[key]

        return self.op(**{**self.keys, **{name: given(self.keys[name]) for name in self.tensors}})


def _assert_model_accurate(trial: Trial, model: Callable[..., Any]) -> None:
    trial.assert_accurate(
        lambda arguments: trial.evaluate(lambda **given: model(tensors_among(given)), arguments)
    )


def _jagged_names(trial: Trial) -> set[str]:
    return {name for item in trial.entry.jagged.items() for name in (item[0], *item[1])}


def _as_on_gpu(trial: Trial) -> AbstractContextManager[Any]:
    return simulation.simulated("sm90") if trial.simulated else nullcontext()


def _batched_names(trial: Trial) -> set[str]:
    """The first tensor, unless the reference or the requirements fix its first axis."""
    tensors = tensors_among(arguments := trial.arguments())
    name, first = next(iter(tensors.items()))
    if trial.route == REFERENCE or not first.ndim or (rows := len(first)) < 3:
        return set()
    for key, x in tensors.items():
        arguments[key] = x.new_empty([n << 12 if n == rows else n for n in x.shape], device="meta")
    if not trial.accepts(arguments, "compile"):
        return set()
    torch.compiler.reset()
    _mark_like_the_first(tensors)
    sizes: list[Any] = []

    def backend(module: torch.fx.GraphModule, _: Any) -> Any:
        inputs = (node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder"))
        sizes.extend(span(x.shape[0]) for x in inputs if torch.is_tensor(x) and x.ndim)
        return module.forward

    with pin(REFERENCE), torch.no_grad(), checked(False):
        torch.compile(_Calling(trial), fullgraph=True, backend=backend)(tensors)
    return set() if (rows, rows) in sizes else {name}


def _mark_like_the_first(tensors: dict[str, torch.Tensor]) -> None:
    rows = len(next(iter(tensors.values())))
    for x in tensors.values():
        for axis in (n for n, size in enumerate(x.shape) if size == rows):
            _torch.maybe_mark_dynamic(x, axis)


def _assert_compiles(trial: Trial, backend: Any) -> None:
    model, dynamic = _Calling(trial), _jagged_names(trial) or _batched_names(trial)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=backend)

    def call(tensors: dict[str, torch.Tensor]) -> Any:
        for name in dynamic & tensors.keys():
            if tensors[name].ndim and len(tensors[name]) > 2:
                _torch.mark_dynamic(tensors[name], 0)  # Specialising it is then an error.
        if trial.entry.jagged:
            for name in tensors.keys() - dynamic:
                _torch.maybe_mark_dynamic(tensors[name], 0)
        elif dynamic:
            _mark_like_the_first(tensors)
        with pin(trial.route, trial.op):
            return compiled(tensors)

    _assert_model_accurate(trial, call)

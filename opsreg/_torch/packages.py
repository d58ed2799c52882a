"""Torch's private APIs for building and loading AOTInductor's packages."""

import operator
import re
import warnings
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from opsreg._torch import graphs, patches
from opsreg.errors import PackageError


def dim_names(size: torch.SymInt) -> dict[str, list[str]]:
    """For each symbol in `size`, the names of the `Dim`s that it was declared by."""
    shape_env: Any = size.node.shape_env
    names = {}
    for symbol in size.node.expr.free_symbols:
        sources = (source.name for source in shape_env.var_to_sources.get(symbol, ()))
        declared = shape_env.source_name_to_debug_name
        texts = (
            source if source.isidentifier() else declared.get(source, "") for source in sources
        )
        names[str(symbol)] = re.findall(r"[^\W\d]\w*", " ".join(texts))
    return names


def guards(program: torch.export.ExportedProgram) -> list[Any]:
    """What tracing assumed of the sizes, and their ranges do not imply, as sympy's."""
    mode = graphs.fake_mode_of(program.graph)
    shape_env = mode and mode.shape_env
    return list(dict.fromkeys(shape_env.get_nontrivial_guards())) if shape_env else []


def written_inputs(program: torch.export.ExportedProgram) -> set[str]:
    """The inputs and buffers that the program writes to, directly or through a view."""
    written = graphs.written_storages(program.graph)
    inputs = (
        (node.name, graphs.value(node)) for node in program.graph.find_nodes(op="placeholder")
    )
    return {name for name, x in inputs if torch.is_tensor(x) and graphs.storage(x) in written}


def compile_package(program: torch.export.ExportedProgram, path: Path) -> None:
    """Keeps small weights out of the code, where no new ones could reach them."""
    from torch._inductor import aoti_compile_and_package

    options: dict[str, Any] = {"always_keep_tensor_constants": True}
    if any(x.numel() == 1 for x in program.state_dict.values()):
        options["joint_graph_constant_folding"] = False
    inner = (x for x in program.graph_module.modules() if isinstance(x, torch.fx.GraphModule))
    reads_sizes = any(node.meta.get("unbacked_bindings") for x in inner for node in x.graph.nodes)
    with (
        warnings.catch_warnings(),
        patches.keeping_equal_layouts(),
        patches.allowing_empty_grids(),
        patches.declaring_arrays(),
        patches.including_float8(),
        patches.launching_nothing() if reads_sizes else nullcontext(),
    ):
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # Torch's, about itself.
        aoti_compile_and_package(program, package_path=str(path), inductor_configs=options)


def loader(path: Path, device_index: int) -> Any:
    """The C++ loader, for one thread at a time, which records no event and so can be captured.

    `aoti_load_package` would also unpickle entries and probe for a compiler.
    """
    try:
        return torch._C._aoti.AOTIModelPackageLoader(str(path), "model", True, 1, device_index)
    except RuntimeError as error:
        raise PackageError(f"{path} cannot be loaded: {error}") from error


def replace_constants(loaded: Any, constants: Mapping[str, torch.Tensor]) -> None:
    """Copies them into the package's own buffer."""
    loaded.load_constants(dict(constants), False, False, False)


def lend_constants(loaded: Any, constants: Mapping[str, torch.Tensor]) -> None:
    """The package reads these very tensors from now on, and does not look at their sizes."""
    if constants:
        loaded.load_constants(dict(constants), False, False, True)


def take_back(lent: Iterable[Any]) -> None:
    """Frees their memory. The garbage collector may call it under any mode, such as a tracer's."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        for x in lent:
            x.set_()


def index_as_they_are(graph: torch.fx.Graph, constants: Iterable[torch.Tensor]) -> None:
    """Leaves the indexing of these constants to ATen, as generated code would fix their sizes."""
    starts = {x.data_ptr() for x in constants}
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.index.Tensor):
        source: Any = node.args[0]
        if source.op == "get_attr":
            held = operator.attrgetter(source.target)(graph.owning_module)
            if held.data_ptr() in starts:
                node.meta["should_fallback"] = True

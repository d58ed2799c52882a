"""Torch's private APIs for building and loading AOTInductor's packages."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from opsreg._torch import graphs, threads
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
    if any(x.numel() == 1 and x.is_floating_point() for x in program.state_dict.values()):
        options["joint_graph_constant_folding"] = False
    with warnings.catch_warnings(), _keeping_equal_layouts(), allowing_empty_grids():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # Torch's, about itself.
        aoti_compile_and_package(program, package_path=str(path), inductor_configs=options)


@contextmanager
def _keeping_equal_layouts() -> Iterator[None]:
    """Stops Inductor from wrapping a launch's tensor anew where only the strides' spelling differs.

    A size that may be 0 makes a stride Max(1, n) in the graph and n in Inductor. It would take the
    wrapped tensor for a copy, copy that back into itself, and fail.
    """
    from torch._inductor import ir
    from torch._inductor.virtualized import V

    def matched(match: Any, tensor: Any, strides: Any) -> Any:
        is_launch = "triton_kernel_wrapper" in str(getattr(V.graph.current_node, "target", ""))
        return tensor if is_launch else match(tensor, strides)

    with threads.replacing(ir, "try_match_insignificant_strides", matched):
        yield


@contextmanager
def allowing_empty_grids() -> Iterator[None]:
    """Torch 2.11 splits a grid's second axis into parts, and divides by their count even if 0."""
    from torch._inductor.runtime.triton_heuristics import Grid2DWithYZOverflow

    def guarded(generate: Any, grid: Any, *args: Any, **kwargs: Any) -> None:
        generate(grid, *args, **kwargs)
        if grid.y_grid == grid.ceildiv("y_grid_raw_", "y_grid_div_"):
            grid.y_grid = grid.ceildiv("y_grid_raw_", "(y_grid_div_ + (y_grid_div_ == 0))")

    with threads.replacing(Grid2DWithYZOverflow, "generate", guarded):
        yield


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

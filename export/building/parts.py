"""Names and roles for the tensors inside a `KeyedJaggedTensor` or a nested tensor."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.export import ExportedProgram

from opsreg import _torch
from opsreg.errors import PackageError
from opsreg.export.runtime.structures import has_parts, is_nested, plain
from opsreg.nn.embedding.collection import is_keyed

_ENDS = "values", "lengths"


class _Nested:
    """Stands in for a nested tensor, which `torch.export` cannot trace."""

    is_nested = True

    def __init__(self, values: Tensor, offsets: Tensor) -> None:
        self.values, self.offsets = lambda: values, lambda: offsets
        self.dtype, self.device = values.dtype, values.device

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise PackageError(
            "a packaged model may take only a nested tensor's values() and offsets()"
        )


@contextmanager
def nesting(model: nn.Module, args: Any) -> Iterator[None]:
    """The model takes `plain(args)`, whose nested tensors are their values and offsets."""

    def whole(example: Any, x: Any) -> Any:
        return _Nested(**x) if is_nested(example) else x

    def hook(_: nn.Module, given: tuple[Any, ...]) -> Any:
        return _torch.pytree.tree_map(whole, tuple(args), given, is_leaf=has_parts)

    if not any(map(is_nested, _torch.pytree.tree_leaves(args))):
        yield
        return
    with model.register_forward_pre_hook(hook, prepend=True):
        yield


def named(program: ExportedProgram, args: Any) -> tuple[dict[str, str], dict[str, tuple[str, ...]]]:
    """Renames the parts of each such input. Gives their roles, and their keys."""
    specs = (s.arg for s in program.graph_signature.input_specs if s.kind.name == "USER_INPUT")
    nodes = {node.name: node for node in program.graph.nodes}
    roles, keys = {}, dict[str, tuple[str, ...]]()
    for x in _torch.pytree.tree_leaves(args, is_leaf=has_parts):
        own: list[Any] = [next(specs) for _ in _torch.pytree.tree_leaves([plain(x)])]
        if is_nested(x):
            roles[own[1].name] = f"offsets of {own[0].name}"
        elif is_keyed(x):
            for spec in own:
                if (name := "_".join(spec.name.rsplit("__", 1))) not in nodes:
                    node, spec.name = nodes[spec.name], name
                    node.name = node.target = name
                keys[spec.name] = tuple(x.keys())
            values, lengths = (next(s.name for s in own if s.name.endswith(end)) for end in _ENDS)
            roles[lengths] = f"lengths of {values}"
    if keys:
        program.graph_module.recompile()
    return roles, keys

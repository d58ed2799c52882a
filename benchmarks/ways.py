"""The ways in which opsreg runs a model."""

import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

import opsreg
from benchmarks.measure import OURS, Run


class Function(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Tensor) -> Tensor:
        return self.function(*args)


def on(route: str | None) -> Any:
    """A pin, or with None the routes that users get."""
    return nullcontext() if route is None else opsreg.pin(route)


def of(
    model: Callable[..., Tensor], args: tuple[Tensor, ...], *, ours: str | None = None
) -> dict[str, Callable[[], Run | None]]:
    def pinned(route: str | None, call: Any) -> Run:
        def run() -> Tensor:
            with on(route):
                return call(*args)

        return run

    def compiled(route: str | None) -> Run:
        torch.compiler.reset()
        return pinned(route, torch.compile(model, fullgraph=True))

    def packaged() -> Run:
        module = model if isinstance(model, nn.Module) else Function(model)
        with tempfile.TemporaryDirectory() as folder, on(ours):
            path = opsreg.export.package(module, args, f"{folder}/model.pt2")
            loaded = opsreg.export.load(path, check_values=False)  # As the other ways do not.
        return lambda: loaded(*args)

    return {
        OURS: lambda: pinned(ours, model),
        f"{OURS} compiled": lambda: compiled(ours),
        f"{OURS} packaged": packaged,
        "compiled reference": lambda: compiled("reference"),
    }

"""Has `AveragedModel` average a table's rows by id, as it does a parameter's.

Left alone it would pair rows by their place, and average or copy the index.
"""

import functools
from contextlib import ExitStack

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from opsreg._torch import loops
from opsreg.nn.embedding.training import Trainer


@functools.cache
def follow_averaged_models() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_submodule)


def _on_submodule(parent: nn.Module, name: str, child: nn.Module) -> None:
    if isinstance(parent, AveragedModel) and name == "module" and _trainers(child):
        parent.update_parameters = functools.partial(_update, parent)  # type: ignore[method-assign]


def _trainers(model: nn.Module) -> list[Trainer]:
    return [module for module in model.modules() if isinstance(module, Trainer)]


def _update(average: AveragedModel, model: nn.Module) -> None:
    with ExitStack() as stack:
        for own, given in zip(_trainers(average.module), _trainers(model), strict=True):
            given.settle()
            own.forget()
            with torch.no_grad():
                own.store.take_ids_of(given.store)
            for store in (own.store, given.store):
                stack.enter_context(loops.holding_only(store, store.weight))
        type(average).update_parameters(average, model)

"""An optimizer's step is also that of each table whose parameter it holds."""

import functools
import weakref
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from opsreg._torch import loops
from opsreg.nn.embedding.row_gradient import RowGradient
from opsreg.nn.embedding.training import TRAINERS, Trainer

_due: weakref.WeakKeyDictionary[Optimizer, dict[Trainer, RowGradient]] = weakref.WeakKeyDictionary()


@functools.cache
def follow_optimizers() -> None:
    register_optimizer_step_pre_hook(loops.never_compiled(_before_step))
    register_optimizer_step_post_hook(loops.never_compiled(_after_step))


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    if not TRAINERS:
        return None
    _withhold(optimizer)
    if not callable(closure := args[1] if len(args) > 1 else kwargs.get("closure")):
        return None

    def withholding() -> Any:
        for trainer, gradient in _due.pop(optimizer, {}).items():
            trainer.stand_in.grad = gradient
        loss = closure()
        _withhold(optimizer)
        return loss

    if len(args) > 1:
        return (args[0], withholding, *args[2:]), kwargs
    return args, kwargs | {"closure": withholding}


def _withhold(optimizer: Optimizer) -> None:
    """The optimizer sees a gradient of zero, so keeps the same state as for any parameter."""
    held = {id(x) for group in optimizer.param_groups for x in group["params"]}
    for trainer in list(TRAINERS.values()):
        gradient = trainer.stand_in.grad
        if id(trainer.stand_in) in held:
            due = _due.setdefault(optimizer, {})
            if isinstance(gradient, RowGradient):
                due[trainer] = gradient
                trainer.stand_in.grad = trainer.stand_in.new_zeros(())
            elif trainer.stand_in.requires_grad:  # Other ranks may have gradients.
                due.setdefault(trainer, trainer.gradient())
        elif isinstance(gradient, RowGradient) and gradient.arrived and gradient.found_inf is None:
            gradient.is_scaled |= loops.called_by_grad_scaler()


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    for trainer, gradient in _due.pop(optimizer, {}).items():
        if trainer.stand_in.grad is not None:
            trainer.stand_in.grad = gradient
        # GradScaler leaves the unscaling to a fused optimizer.
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:
            gradient.div_(scale.to(gradient.device))
        trainer.step(gradient)


def with_table_parameters(state_dict: Mapping[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    """An optimizer's `state_dict` that lacks the dynamic tables' parameters, made to fit.

    One that has them comes back as it is.
    """
    stand_ins = {id(trainer.stand_in) for trainer in TRAINERS.values()}
    groups = [dict(group) for group in state_dict["param_groups"]]
    fresh = 1 + max((n for group in groups for n in group["params"]), default=-1)
    for stored, group in zip(groups, optimizer.param_groups, strict=False):
        places = [n for n, x in enumerate(group["params"]) if id(x) in stand_ins]
        if len(stored["params"]) + len(places) == len(group["params"]):
            for place in places:
                added = {"params": fresh}
                if "param_names" in stored:
                    added["param_names"] = group.get("param_names", {place: "table"})[place]
                for key, value in added.items():
                    stored[key] = [*stored[key][:place], value, *stored[key][place:]]
                fresh += 1
    return {**state_dict, "param_groups": groups}

"""Checks that a route keeps nothing from one call to the next, and suits a training loop."""

import torch
from torch import Tensor

from opsreg._torch.graphs import tensors_in
from opsreg.registry.call import Arguments, tensors_among
from opsreg.testing.accuracy import NotRun, identical, require
from opsreg.testing.trial import Results, Trial, has_arithmetic, upstream

_LOSS_SCALE = 2.0**20


def fresh_values(trial: Trial) -> None:
    """New values in the same memory give new results, and the old results stay."""

    def run(arguments: Arguments) -> Results:
        tensors = tensors_among(arguments)
        wanted = {name: x.clone() for name, x in tensors.items()}
        for name, x in tensors_among(trial.arguments(seed=1)).items():
            if x.shape == tensors[name].shape and x.is_floating_point():
                tensors[name].data.copy_(x)
        first = trial.run(arguments)
        kept = {name: x.clone() for name, x in first.items()}
        for name, x in wanted.items():
            tensors[name].data.copy_(x)
        second = trial.run(arguments)
        for name, x in kept.items():
            require(identical(x, first[name]), f"a later call overwrites {name}")
        return second

    trial.assert_accurate(run)


def backward(trial: Trial) -> None:
    """It may follow another call, run twice, and be given scaled or infinite gradients."""

    def run(arguments: Arguments) -> Results:
        given = trial.leaves(arguments)
        inputs = {name: x for name, x in tensors_among(given).items() if x.requires_grad}
        with trial.routed():
            outputs = tensors_in(trial.call(**given))
            ends = {n: x for n, x in enumerate(outputs) if x.requires_grad and x.numel()}
            if not all(map(has_arithmetic, ends.values())):
                raise NotRun("a float8 gradient cannot be scaled")
            if not ends:
                raise NotRun("no output has a gradient")
            trial.call(**trial.leaves(trial.arguments(seed=1)))

            def gradients(scale: float) -> list[Tensor]:
                passed = [upstream(x, n) * scale for n, x in ends.items()]
                kept = [x.clone() for x in passed]
                found = torch.autograd.grad(
                    [*ends.values()], [*inputs.values()], passed, True, materialize_grads=True
                )
                require(all(map(identical, passed, kept)), "the backward writes to its gradient")
                return [x / scale if scale < torch.inf else x for x in found]

            overflowed = gradients(torch.inf)
            grads = gradients(_LOSS_SCALE if trial.dtype != torch.float16 else 1)
        require(
            not (any(x.any() for x in grads) and all(x.isfinite().all() for x in overflowed)),
            "the backward hides an infinite gradient, so GradScaler would not skip the step",
        )
        results = {f"output {n}": x.detach() for n, x in enumerate(outputs)}
        return results | {f"the gradient of {n}": x for n, x in zip(inputs, grads, strict=True)}

    trial.assert_accurate(run)

"""Times each call that a model makes, eagerly and on its own device."""

import bisect
import copy
import warnings
from collections import Counter
from typing import Any

import torch
from torch import nn

from opsreg import _torch
from opsreg._torch import watching
from opsreg._torch.graphs import tensors_in
from opsreg.coverage.results import Timing
from opsreg.export.building import sources
from opsreg.lowering import dispatch
from opsreg.lowering.library import PINS_ARGUMENT
from opsreg.registry.entry import ENTRIES

_RUNS = 3
_LABEL = "opsreg call "

Key = tuple[str, str, str | None]


class _Labelling(torch.overrides.TorchFunctionMode):
    """Gives each call a range in the profile, and notes autograd's number for it."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[int, Key]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, route = kwargs or {}, getattr(func, "__name__", str(func)), None
        if _torch.is_operator(func) and (entry := ENTRIES.get(func.name())):
            named = {key: x for key, x in kwargs.items() if key != PINS_ARGUMENT}
            name, route = (
                entry.name,
                dispatch.explain(entry, entry.bind(args, named), None, "eager").route,
            )
        elif name == "__get__":
            return func(*args, **kwargs)
        self.calls.append((watching.sequence_number(), (name, sources.here().source, route)))
        with torch.profiler.record_function(f"{_LABEL}{len(self.calls) - 1}"):
            return func(*args, **kwargs)


def timings(
    model: nn.Module, args: Any, device: torch.device, *, train: bool
) -> tuple[Timing, ...]:
    """The mean of some runs of a copy, the slowest first. On a GPU it is the kernels' time."""
    model, labelling = copy.deepcopy(watching.uncompiled(model)), _Labelling()
    if not (train and model.training):
        model.train(train)

    def run() -> None:
        fresh = _torch.pytree.tree_map_only(
            torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), tuple(args)
        )
        with torch.set_grad_enabled(train), labelling:
            outputs = model(*fresh)
        ends = [x for x in tensors_in(outputs) if x.requires_grad]
        torch.autograd.backward(ends, [torch.ones_like(x) for x in ends])

    kinds, on_gpu = torch.profiler.ProfilerActivity, device.type == "cuda"
    with (
        torch.random.fork_rng([device] if on_gpu else []),
        warnings.catch_warnings(action="ignore"),
    ):
        run()
        with torch.profiler.profile(activities=[kinds.CPU, *[kinds.CUDA] * on_gpu]) as profile:
            for _ in range(_RUNS):
                run()

    totals: Counter[Key] = Counter()
    for event in (e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CPU):
        if event.name.startswith(_LABEL):
            index = int(event.name.removeprefix(_LABEL))
        elif (
            event.name.startswith("autograd::engine::evaluate_function") and event.sequence_nr >= 0
        ):
            index = bisect.bisect_right(labelling.calls, event.sequence_nr, key=lambda c: c[0]) - 1
        else:
            continue
        spent = event.device_time_total if on_gpu else event.cpu_time_total
        totals[labelling.calls[index][1]] += spent / 1000 / _RUNS
    return tuple(Timing(*key, ms) for key, ms in totals.most_common() if ms > 0)

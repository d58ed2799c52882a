"""A copy of a model on fake tensors, and answers for when it reads their values.

A value is computed for real only when the model asks for it, and only from small tensors.
"""

import copy
import sys
from collections import Counter
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from opsreg import _torch
from opsreg._torch import graphs, watching
from opsreg._torch.graphs import tensors_in
from opsreg.nn.embedding.tiers import Tiers

MOST_ELEMENTS = 2**22
"""That are computed for one value, over all the tensors on the way."""
_LIBRARIES = {"torch", "triton", *sys.stdlib_module_names} - {"__main__", "types"}
_SAME_GUESSES = 128
"""Then a line gets the other answer, so that a loop on a value ends."""


class StandIns:
    def __init__(self, denied: frozenset[str] = frozenset()) -> None:
        """At the `denied` lines a guess is False, and elsewhere True."""
        self.mode, self.denied = watching.fake_mode(), denied
        self.guessed: Counter[str] = Counter()
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._real: dict[int, Tensor] = {}
        self._log: list[tuple[Any, Any, Any]] = []

    def of(self, x: Any) -> Any:
        """A copy that a run may change. What cannot be copied is shared."""
        if id(x) not in self._copies:
            self._copies[id(x)] = x, self._copy(x)
        return self._copies[id(x)][1]

    def record(self, operator: Any, args: Any, kwargs: Any, result: Any) -> None:
        self._log.append((operator, (args, kwargs), result))

    def values(self, tensors: Any) -> Any | None:
        """With a real tensor for each fake one, or None if that would take too much."""
        needed, steps, size = set(map(graphs.storage, tensors_in(tensors))), [], 0
        written: set[int] = set()
        for operator, given, result in reversed(self._log):
            changed = graphs.written(operator, *given)
            made = [*tensors_in(result), *changed]
            if not needed.isdisjoint(map(graphs.storage, made)):
                size += 0 if operator.is_view else sum(x.numel() for x in made)
                if size > MOST_ELEMENTS:
                    return None
                steps.append((operator, given, result))
                needed.update(map(graphs.storage, tensors_in(given)))
                written.update(map(graphs.storage, changed))
        known: dict[int, Tensor] = {}

        def real(x: Tensor) -> Tensor:
            if id(x) not in known:
                root = self._real[id(x)] if isinstance(x, graphs.FakeTensor) else x
                known[id(x)] = root.clone() if graphs.storage(x) in written else root
            return known[id(x)]

        try:
            with _torch.on_real_tensors(), _torch.autocast_disabled(), torch.no_grad():
                with torch.random.fork_rng(devices=[]):
                    for operator, given, result in reversed(steps):
                        args, kwargs = _torch.pytree.tree_map_only(Tensor, real, given)
                        made = tensors_in(operator(*args, **kwargs))
                        known |= zip(map(id, tensors_in(result)), made, strict=True)
                return _torch.pytree.tree_map_only(Tensor, real, tensors)
        except (KeyError, RuntimeError, IndexError):  # A meta tensor, or an op for a GPU only.
            return None

    def value(self, x: Tensor, source: str) -> Tensor:
        """`x`'s values, or else a guess."""
        if (known := self.values(x)) is not None:
            return known
        with _torch.on_real_tensors():
            return torch.tensor(self.guess(source), dtype=x.dtype).expand(x.shape)

    def guess(self, source: str) -> bool:
        usual = self.guessed[source] // _SAME_GUESSES % 2 == 0
        self.guessed[source] += 1
        return usual != (source in self.denied)

    def _copy(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            return self._fake(x)
        if isinstance(x, nn.Module):
            x = watching.uncompiled(x)
            twin = object.__new__(type(x))
            self._copies[id(x)] = x, twin
            vars(twin).update({name: self.of(value) for name, value in vars(x).items()})
            return twin
        if isinstance(x, Tiers):  # Fake rows lie nowhere, and a package reads both tiers at once.
            return None
        if isinstance(x, MethodType) and isinstance(x.__self__, nn.Module):
            return MethodType(x.__func__, self.of(x.__self__))
        if isinstance(x, tuple):
            items = [self.of(item) for item in x]
            return (
                tuple(items)
                if type(x) is tuple
                else type(x)(*items)
                if hasattr(x, "_fields")
                else x
            )
        # A cache or a config, in which a run could leave fake tensors.
        is_users = type(x).__module__.partition(".")[0] not in _LIBRARIES
        is_object = is_users and hasattr(x, "__dict__") and not callable(x)
        if not (isinstance(x, list | dict | set) or is_object):
            return x
        try:
            twin = copy.copy(x)
        except Exception:
            return x
        self._copies[id(x)] = x, twin
        if isinstance(x, list):
            twin[:] = map(self.of, x)  # type: ignore[index]
        elif isinstance(x, dict):
            for key, value in x.items():
                dict.__setitem__(twin, key, self.of(value))  # type: ignore[arg-type]
        if is_object and twin is not x:
            vars(twin).update({name: self.of(value) for name, value in vars(x).items()})
        return twin

    def _fake(self, x: Tensor) -> Tensor:
        if not x.is_meta:
            fake: Tensor = self.mode.from_tensor(x, static_shapes=True)
            if not isinstance(x, graphs.FakeTensor):
                self._real[id(fake)] = x
            return fake
        with self.mode:
            fake = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cpu")
            if isinstance(x, nn.Parameter):
                return nn.Parameter(fake, x.requires_grad)
            return fake.requires_grad_(x.requires_grad)

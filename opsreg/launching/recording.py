"""Runs a function on real tensors, and writes down what it does as lines of Python.

A tensor is `t0`, `t1` and so on, a number `n0`, and any other object a constant `c0`. Sizes are
read anew by each replay, so nothing here has to know how an operation shapes its result.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsreg import _torch, _triton
from opsreg._torch import graphs
from opsreg.launching import binaries, numbers
from opsreg.launching.groups import leaves
from opsreg.launching.launches import Launch, read_by
from opsreg.launching.numbers import Number, value_of

_STATIC = {"dtype", "device", "ndim", "dim", "itemsize", "element_size", "requires_grad"}
_STATIC |= {"is_floating_point", "is_complex", "is_cuda", "is_cpu", "is_meta", "promote_types"}
"""What follows from a replay's facts, and so needs no guard."""
_PROPERTIES = {"shape", "layout", "is_nested"}
_QUERIES = {"stride", "numel", "storage_offset", "is_contiguous"}
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_CONSTANTS = type(None), bool, str, torch.dtype, torch.layout
_BUILT_IN: dict[Any, Any] = {torch.sym_min: min, torch.sym_max: max}


class Line(NamedTuple):
    text: str
    is_guard: bool = False
    sets: tuple[str, ...] | None = None
    """Its names, if it has no effect but to set them."""


class _Answer(NamedTuple):
    """The variables that a call of torch's set."""

    name: str
    kind: Any
    """The type of the sequence that it gave, if it gave one."""
    members: list[tuple[str, Any]]
    """Each with what makes an empty tensor like it, if it is a tensor."""


@dataclass
class Path:
    """One way through the function."""

    lines: list[Line] = field(default_factory=list)
    answers: list[_Answer] = field(default_factory=list)


class Miss(NamedTuple):
    """A replay got this far along a path, and then needed a branch that is not recorded."""

    path: Path
    guards: int
    variables: dict[str, Any]


class Recorder(torch.overrides.TorchFunctionMode):
    """One recording. After a `miss` it repeats none of the work that the replay has done.

    With `checks_only` the function is run for its guards and its result, a constant.
    """

    def __init__(self, scope: dict[str, Any], miss: Miss | None, checks_only: bool) -> None:
        self.path, self.is_recording = Path(), True
        self._scope, self._checks_only = scope, checks_only
        self._miss = None if checks_only else miss
        self._counter, self._guards = itertools.count(), 0
        self._tensors: dict[int, tuple[str, Any]] = {}
        self._known: dict[str, Any] = {}

    def run(
        self, function: Callable[[dict[str, Any]], Any], arguments: Mapping[str, Any]
    ) -> tuple[Any, Path | None]:
        """The function's result, and its path unless it did what cannot be replayed."""
        try:
            given = {name: self._argument(name, x) for name, x in arguments.items()}
            with self, read_by(self._launch):
                result = function(given)
            self._write(f"return {self._spell(result)}")
            is_whole = self.is_recording and _is_plain(result)
        finally:
            self.is_recording = False
        return _values(result), self.path if is_whole else None

    def compute(self, form: str, function: Callable[..., Any], *operands: Any) -> Any:
        value = function(*map(value_of, operands))
        if not self._vary(operands):
            return value
        if (text := form.format(*map(self._spell, operands))) not in self._known:
            self._known[text] = number = self._named(value)
            self._write(f"{number.name} = {text}", sets=(number.name,))
        return self._known[text]

    def decide(self, form: str, function: Callable[..., Any], *operands: Any) -> bool:
        holds = function(*map(value_of, operands))
        if self._vary(operands):
            text = form.format(*(spelt := [*map(self._spell, operands)]))
            if len({*spelt}) > 1 or isinstance(operands[0], float):
                self._guard(text if holds else f"not {text}")
            if value_of(operands[0]) == value_of(operands[1]) and form[3:5] in ("==", "!="):
                operands[0].is_fixed |= not self._vary(operands[1:])
        return holds

    def require(self, name: str, value: Any) -> None:
        if isinstance(value, float) and value != value:
            self.is_recording = False
        sign = "is" if value is None or type(value) is bool else "=="
        self._guard(f"{name} {sign} {self._spell(value)}")

    def __torch_function__(self, f: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, f.__name__
        if name == "__get__":
            name = getattr(f.__self__, "__name__", name)
        if f in _BUILT_IN:
            return self.compute(f"{_BUILT_IN[f].__name__}({{}}, {{}})", _BUILT_IN[f], *args)
        if not self.is_recording:
            return f(*_values(args), **_values(kwargs))
        if name in _STATIC or (self._checks_only and name == "_set_grad_enabled"):
            return f(*args, **kwargs)
        if name in ("size", "stride", "__len__"):
            sizes = self._query(args[0], "stride" if name == "stride" else "shape")
            axis = 0 if name == "__len__" else kwargs.get("dim", (*args, None)[1])
            return sizes if axis is None else sizes[axis]
        if name in _PROPERTIES | _QUERIES and len(args) == 1 and not kwargs:
            return self._query(args[0], name)
        return self._call(f, name, args, kwargs)

    def _query(self, x: Tensor, name: str) -> Any:
        text = f"{self._spell(x)}.{name}{'()' * (name in _QUERIES)}"
        if text not in self._known:
            self._known[text] = self._answer(text, lambda: _read(x, name), is_needed=False)
        return self._known[text]

    def _call(self, f: Any, name: str, args: Any, kwargs: Any) -> Any:
        spelt = [*map(self._spell, args), *(f"{k}={self._spell(x)}" for k, x in kwargs.items())]
        is_property = f.__name__ == "__get__" and name != "__get__"
        text = f"{spelt[0]}.{name}" if is_property else f"{self._spell(f)}({', '.join(spelt)})"
        if name.endswith("_") and not name.endswith("__") and args:  # It may change the sizes.
            self._known = {k: x for k, x in self._known.items() if not k.startswith(f"{spelt[0]}.")}

        def run() -> Any:
            return f(*_values(args), **_values(kwargs))

        if name == "new_empty" and args[1:]:
            sizes = args[1] if isinstance(args[1], tuple | list) else args[1:]
            text = self._bare_allocation(args[0], sizes, **kwargs) or text
            result = self._answer(text, run, is_needed=False)
            self._known[f"{self._spell(result)}.shape"] = torch.Size(sizes)
            return result
        result = self._answer(text, run, is_needed=name not in _ALLOCATIONS)
        if self._checks_only and name not in _ALLOCATIONS:  # Replays would repeat the work.
            self.is_recording &= all(map(_torch.is_view, leaves(result)))
        return result

    def _bare_allocation(self, x: Tensor, sizes: Any, dtype: Any = None, **others: Any) -> str:
        """`x.new_empty(sizes)` at half the host's cost, or nothing if that cannot be had."""
        is_plain = isinstance(dtype, torch.dtype | None) and all(isinstance(n, int) for n in sizes)
        if others or not is_plain or (allocate := _torch.bare_allocator(x)) is None:
            return ""
        factors = [f"({self._spell(size)} or 1)" for size in sizes]
        strides = "".join(f"{' * '.join(factors[n + 1 :]) or 1}, " for n in range(len(sizes)))
        function, shape, kind = map(self._spell, (allocate, tuple(sizes), dtype or x.dtype))
        return f"{function}({shape}, ({strides}), {kind})"

    def _answer(self, text: str, run: Callable[[], Any], *, is_needed: bool) -> Any:
        """Adds the lines that set variables to `text`, and gives the function their values."""
        try:
            with read_by(None):
                result = run() if self._miss is None else self._recalled(self._miss)
        except Exception:  # The function may catch it, and a replay would not.
            self.is_recording = False
            raise
        kind = type(result) if isinstance(result, tuple | list) else None
        answer = _Answer(f"t{next(self._counter)}", kind, [])
        self.path.answers.append(answer)
        if kind and is_needed:  # How many it gives may depend on a size.
            self._write(f"{answer.name} = {text}")
            self.require(f"len({answer.name})", len(result))
            text = f"{answer.name}; {answer.name} = None"
        members, constants = list(result) if kind else [result], []
        for n, x in enumerate(members):
            if isinstance(x, Tensor) or type(x) in numbers.KINDS:
                members[n] = self._named(x)
                answer.members.append((self._spell(members[n]), _maker(x)))
            else:
                answer.members.append((name := f"n{next(self._counter)}", None))
                constants.append((name, x))
        names = tuple(name for name, _ in answer.members)
        # A resumed recording looks for its tensors and their sizes among the replay's variables.
        is_spare = self._checks_only and not is_needed
        targets = f"[{', '.join(names)}]" if kind else names[0]
        self._write(f"{targets} = {text}", sets=names if is_spare else None)
        for name, x in constants:
            self.is_recording &= isinstance(x, _CONSTANTS)
            self.require(name, x)
        return kind(members) if kind else members[0]

    def _recalled(self, miss: Miss) -> Any:
        """What the replay got from the next call. A tensor that it has dropped is never read."""
        name, kind, members = miss.path.answers[len(self.path.answers)]
        if (whole := miss.variables.pop(name, None)) is not None:
            return whole
        found = ((miss.variables.pop(name), make) for name, make in members)
        values = [make() if x is None and make else x for x, make in found]
        return kind(values) if kind else values[0]

    def _argument(self, name: str, x: Any) -> Any:
        if isinstance(x, Tensor) and id(x) in self._tensors:
            x = x.detach().requires_grad_(x.requires_grad)
        if isinstance(x, torch.Size):
            names = tuple(map(self._spell, x := torch.Size(map(self._named, x))))
            self._write(f"[{', '.join(names)}] = arguments[{name!r}]", sets=names)
        elif isinstance(x, Tensor) or type(x) in numbers.KINDS:
            own = self._spell(x := self._named(x))
            self._write(f"{own} = arguments[{name!r}]", sets=(own,))
        return x

    def _launch(self, launch: Launch) -> None:
        self.is_recording &= not (launch.is_tuned or _triton.INTERPRETING)
        if self.is_recording:
            launch = binaries.with_fixed_constants(launch.alternatives()[0])
        with graphs.no_torch_function(), read_by(None):
            self.is_recording = self.is_recording and binaries.can_be_replayed(launch)
            if self.is_recording:
                self._write(binaries.python_for(launch, self._spell))
            if self._miss is None:
                grid, args, kwargs = _values((launch.grid, launch.args, dict(launch.kwargs)))
                replace(launch, grid=grid, args=args, kwargs=kwargs).make()

    def _named(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return numbers.KINDS[type(x)](self, f"n{next(self._counter)}", x)
        if id(x) in self._tensors:  # At another layout `contiguous` would give another tensor.
            x = x.detach()
        name, key = f"t{next(self._counter)}", id(x)

        def release(_: Any) -> None:
            self._tensors.pop(key, None)
            self._write(f"{name} = None", sets=() if self._checks_only else None)

        self._tensors[key] = name, weakref.ref(x, release)
        return x

    def _vary(self, operands: tuple[Any, ...]) -> bool:
        return self.is_recording and any(isinstance(x, Number) and not x.is_fixed for x in operands)

    def _guard(self, condition: str) -> None:
        if condition not in self._known:
            self._known[condition] = True
            self._write(condition, is_guard=True)
            self._guards += 1
            if self._miss is not None and self._guards > self._miss.guards:
                self._miss = None

    def _write(self, text: str, **options: Any) -> None:
        if self.is_recording:
            self.path.lines.append(Line(text, **options))

    def _spell(self, x: Any) -> str:
        if isinstance(x, Number):
            return self._spell(x.value) if x.is_fixed else x.name
        if isinstance(x, Tensor) and id(x) in self._tensors:
            return self._tensors[id(x)][0]
        if x is None or type(x) in (bool, int, str):
            return f"({x})" if type(x) is int and x < 0 else repr(x)
        if type(x) is dict:
            return f"{{{''.join(f'{k!r}: {self._spell(v)}, ' for k, v in x.items())}}}"
        if type(x) is slice:
            return f"slice{self._spell((x.start, x.stop, x.step))}"
        if isinstance(x, tuple | list):
            members = "".join(f"{self._spell(member)}, " for member in x)
            if hasattr(x, "_make"):
                return f"{self._spell(type(x))}({members})"
            return f"[{members}]" if isinstance(x, list) else f"({members})"
        if type(x) is float and abs(x) < float("inf"):
            return f"({x!r})"
        self._scope[name := f"c{id(x)}"] = x
        return name


def is_recording() -> bool:
    return isinstance(_torch.innermost_function_mode(), Recorder)


def _read(x: Tensor, name: str) -> Any:
    return getattr(x, name)() if name in _QUERIES else getattr(x, name)


def _maker(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return None
    return functools.partial(torch.empty, (0,) * x.ndim, dtype=x.dtype, device=x.device)


def _values(x: Any) -> Any:
    """With plain numbers. Pytree's `tree_map` would not look into a `torch.Size` or a slice."""
    if type(x) is slice:
        return slice(*_values((x.start, x.stop, x.step)))
    if type(x) is dict:
        return {key: _values(member) for key, member in x.items()}
    if isinstance(x, tuple | list):
        return getattr(type(x), "_make", type(x))([_values(member) for member in x])
    return value_of(x)


def _is_plain(x: Any) -> bool:
    """Any other object could hold tensors, which a replay would not put there."""
    if type(x) is dict or isinstance(x, tuple | list):
        return all(map(_is_plain, x.values() if type(x) is dict else x))
    return isinstance(x, (Tensor, int, float, *_CONSTANTS))

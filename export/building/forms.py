"""Follows integer tensors through ATen calls, as linear sums of parts of the inputs.

Whatever cannot be followed exactly has no form, so that no rule ever refuses a valid request.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from opsreg import _torch
from opsreg._torch import graphs
from opsreg.export.manifest.rules import Part
from opsreg.export.manifest.sizes import Size

ONE, RAMP = "", "1, 2, 3, ..."
"""The keys of a constant and of its running sums. Any other string is a size's symbol."""

_UNCHANGED = (
    "to", "_to_copy", "type_as", "clone", "contiguous", "detach", "detach_", "alias",
    "lift_fresh_copy",
)  # fmt: skip
_REFOLDED = "view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze"
_REORDERED = "permute", "transpose", "t", "numpy_T", "flip", "roll"


@dataclass(frozen=True)
class Form:
    terms: Mapping[Part | str, int] = field(default_factory=dict)
    led: bool = False
    """A zero stands before the elements."""
    shuffled: bool = False
    """The tensor has these elements, but in an unknown shape and order."""

    @property
    def is_constant(self) -> bool:
        return all(isinstance(key, str) and key != RAMP for key in self.terms)

    def plus(self, other: "Form", factor: int = 1) -> "Form":
        terms = dict(self.terms)
        for key, f in other.terms.items():
            terms[key] = terms.get(key, 0) + factor * f
        return replace(self, terms={key: f for key, f in terms.items() if f})

    def times(self, factor: int) -> "Form":
        return replace(self, terms={}).plus(self, factor)

    def mapped(self, change: Callable[[Part | str], "Form | None"]) -> "Form | None":
        result = Form()
        for key, factor in self.terms.items():
            if (changed := change(key)) is None:
                return None
            result = result.plus(changed, factor)
        return result


def is_integer(x: Any) -> bool:
    return isinstance(x, Tensor) and not (
        x.is_floating_point() or x.is_complex() or x.dtype == torch.bool
    )


class Follower(graphs.TorchDispatchMode):
    """Knows fake tensors by identity. As a dispatch mode, it follows the calls in a block."""

    def __init__(self, symbols: Mapping[str, str], written: set[int]) -> None:
        super().__init__()
        self._symbols, self._written = symbols, written
        self._known: dict[int, tuple[Tensor, list[Form]]] = {}
        self._ranks: dict[str, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.follow(func, args, kwargs or {}, result)
        return result

    def start(self, name: str, x: Tensor) -> None:
        self._ranks[name] = x.ndim
        self.note(x, [Form({Part(name): 1})])

    def note(self, x: Any, forms: Sequence[Form | None]) -> None:
        if is_integer(x) and graphs.storage(x) not in self._written:
            self._known[id(x)] = x, [form for form in forms if form is not None]

    def forms(self, x: Any) -> list[Form]:
        """Each gives some of the elements of `x`. One that is not shuffled gives them all."""
        if isinstance(x, Tensor):
            return self._known.get(id(x), (x, []))[1]
        size = Size.of(x, self._symbols)
        if size is None:
            return []
        terms: dict[Any, int] = {ONE: size.constant}
        return [Form().plus(Form(terms | size.factors))]

    def exact(self, x: Any) -> Form | None:
        forms = self.forms(x)
        return forms[0] if len(forms) == 1 and not forms[0].shuffled else None

    def follow(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        given = graphs.named_arguments(function, args, kwargs)
        name = graphs.bare_name(function).removeprefix("aten::")
        x: Any = next(iter(args), None)
        if name == "unbind":
            for index, row in enumerate(result):
                self.note(row, [self._sliced(x, given["dim"], index, index + 1)])
        elif is_integer(result):
            self.note(result, self._transferred(name, x, given, result))

    def _transferred(
        self, name: str, x: Any, given: dict[str, Any], result: Tensor
    ) -> Sequence[Form | None]:
        if name in _UNCHANGED or (name in _REFOLDED and _same_shape(x, result)):
            return self.forms(x) if _holds(result, x) else []
        if name in (*_REFOLDED, *_REORDERED):
            return self._shuffled([x]) if result.dtype == x.dtype else []
        match name:
            case "add" | "sub":
                sign = 1 if name == "add" else -1
                alpha = given["alpha"]
                return self.summed(x, given["other"], sign * alpha) if type(alpha) is int else []
            case "mul" if type(given["other"]) is int:
                return [form.times(given["other"]) for form in self.forms(x)]
            case "neg":
                return [form.times(-1) for form in self.forms(x)]
            case "slice" if given["step"] == 1:
                return [self._sliced(x, given["dim"], given["start"] or 0, given["end"])]
            case "select" if type(index := given["index"]) is int:
                return [self._sliced(x, given["dim"], index, index + 1 or None)]
            case "diff" if (given["n"], x.ndim) == (1, 1) and given["prepend"] is given[
                "append"
            ] is None:
                later, earlier = self._sliced(x, 0, 1, None), self._sliced(x, 0, 0, -1)
                return [later.plus(earlier, -1)] if later and earlier else []
            case "sum" if result.ndim == 0 and x.ndim == 1:
                return [self._total(_running(self.exact(x)), x.shape[0])]
            case "cumsum" if x.ndim == 1:
                return [_running(self.exact(x))]
            case "opsreg::jagged_offsets":
                return [_led(_running(self.exact(x)))]
            case "pad" | "constant_pad_nd" if x.ndim == 1 and list(given["pad"]) == [1, 0]:
                is_zero = given.get("mode", "constant") == "constant" and not given["value"]
                return [_led(self.exact(x))] if is_zero else []
            case "zeros" | "new_zeros" | "zeros_like":
                return [Form()]
            case "cat" if len(x) == 2 and self.exact(x[0]) == Form() and _is_single(x[0]):
                return [_led(self.exact(x[1]))] if self.exact(x[1]) else self._shuffled(x)
            case "cat" | "stack":
                return self._shuffled(x)
        return []

    def summed(self, x: Any, y: Any, factor: int) -> list[Form]:
        """Of x + factor · y."""
        a, b = self.exact(x), self.exact(y)
        if b is not None and b.is_constant and not b.led and _is_scalar(y):
            forms = (f if not (f.led and b.terms) else _unled(f) for f in self.forms(x))
            return [form.plus(b, factor) for form in forms]
        if a is None or b is None or a.led != b.led or not _same_shape(x, y):
            return []
        return [a.plus(b, factor)]

    def _shuffled(self, tensors: Sequence[Tensor]) -> list[Form]:
        return [_unled(form) for x in tensors for form in self.forms(x)]

    def _sliced(self, x: Tensor, axis: int, start: Any, stop: Any) -> Form | None:
        form, axis = self.exact(x), axis % x.ndim
        if form is None or (span := _span(start, stop, x.shape[axis])) is None:
            return None
        if span == (0, None):
            return form
        if span == (-1, None) and x.ndim == 1 and (total := self._total(form, x.shape[0])):
            return total
        if form.led:
            ends = {(1, None): replace(form, led=False), (0, -1): form.mapped(_before)}
            return ends.get(span, Form() if span == (0, 1) else None)

        def narrowed(key: Part | str) -> Form | None:
            if isinstance(key, str):
                return None if key == RAMP else Form({key: 1})
            is_plain = key.kind == "each" and self._ranks[key.input] == x.ndim
            if is_plain and (part := _narrowed(key, axis, *span)):
                return Form({part: 1})
            return None

        return form.mapped(narrowed)

    def _total(self, form: Form | None, length: Any) -> Form | None:
        """The last of running sums."""

        def last(key: Part | str) -> Form | None:
            if key == RAMP:
                return count and count.plus(Form({ONE: int(bool(form and form.led))}), -1)
            is_running = isinstance(key, Part) and key.kind == "running"
            return Form({replace(key, kind="sum"): 1}) if is_running else None  # type: ignore[type-var]

        count = self.exact(length)
        return form and form.mapped(last)


def _running(form: Form | None) -> Form | None:
    def summed(key: Part | str) -> Form | None:
        if isinstance(key, Part):
            return Form({replace(key, kind="running"): 1}) if key.kind == "each" else None
        return Form({RAMP: 1}) if key == ONE else None

    result = form and form.mapped(summed)
    return replace(result, led=form.led) if form and result else None


def _before(key: Part | str) -> Form | None:
    """Running sums that leave out each element itself."""
    if isinstance(key, Part) and key.kind == "running":
        return Form({key: 1, replace(key, kind="each"): -1})
    return Form({RAMP: 1, ONE: -1}) if key == RAMP else None


def _led(form: Form | None) -> Form | None:
    return None if form is None or form.led else replace(form, led=True)


def _unled(form: Form) -> Form:
    return Form(form.terms, shuffled=True)


def _narrowed(part: Part, axis: int, start: int, stop: int | None) -> Part | None:
    if part.is_whole:
        return replace(part, axis=axis, start=start, stop=stop)
    front, back = part.start, part.stop or 0
    if part.axis != axis or front < 0 or back > 0 or start < 0 or (stop or 0) > 0:
        return None
    return replace(part, start=front + start, stop=back + (stop or 0) or None)


def _span(start: Any, stop: Any, length: Any) -> tuple[int, int | None] | None:
    """A slice's ends as Python's, which hold for every length."""
    if stop is None or (type(stop) is int and stop >= 2**62):
        stop = length
    behind = _expression(stop) - _expression(length)
    if type(start) is not int:
        return None
    if behind == 0:
        return start, None
    if (type(stop) is not int and behind.is_Integer and behind < 0) or (start, behind) == (0, -1):
        return start, int(behind)
    return (start, stop) if type(stop) is int and stop else None


def _expression(size: Any) -> Any:
    return _torch.expression(size) if isinstance(size, torch.SymInt) else size


def _holds(result: Tensor, x: Any) -> bool:
    """Whether a cast keeps every value that a rule could allow."""
    return is_integer(x) and (result.dtype == x.dtype or result.dtype in (torch.int32, torch.int64))


def _same_shape(x: Any, y: Any) -> bool:
    shapes = (list(map(_expression, getattr(one, "shape", ()))) for one in (x, y))
    return next(shapes) == next(shapes)


def _is_scalar(x: Any) -> bool:
    return not isinstance(x, Tensor) or x.ndim == 0


def _is_single(x: Tensor) -> bool:
    return list(map(_expression, x.shape)) == [1]

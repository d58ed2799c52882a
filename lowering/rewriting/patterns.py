"""An op's formulas as patterns, and the arguments that a loose match of one proposes."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opsreg import _torch
from opsreg._torch import graphs
from opsreg.lowering import validation
from opsreg.lowering.rewriting.terms import CAST, COMMUTATIVE, PERMUTE, RESHAPE, Term, Terms
from opsreg.registry import pins
from opsreg.registry.call import Arguments, tensors_among
from opsreg.registry.entry import REFERENCE, Entry, Spelling
from opsreg.registry.samples import Maker, draw

_MOST_SWITCHES = 6
_BY_OPERAND = ("aten::add", "aten::mul")

Pairs = tuple[tuple[Term, Term], ...]
"""Terms of a pattern, each with the graph's term that stands in its place."""


@dataclass(frozen=True)
class Pattern:
    spelling: Spelling
    constants: Arguments
    """The example's arguments that are no tensors."""
    inputs: dict[Term, str]
    outputs: tuple[Term, ...]
    omissible: frozenset[Term]
    """Optional inputs that are only ever added or multiplied in, so that a match may lack them."""

    def matches(self, pattern: Term, found: Term, pairs: Pairs = ()) -> Iterator[Pairs]:
        """Each way in which the operations agree, whatever the constants, casts and views."""
        want, have, pairs = core(pattern), core(found), (*pairs, (pattern, found))
        if want in self.inputs:
            if all(core(f) is have for p, f in pairs if core(p) is want):
                yield pairs
            return
        if want.op and (want.op, len(want.operands)) == (have.op, len(have.operands)):
            swaps = want.op in COMMUTATIVE and len(set(have.operands)) == 2
            for operands in (have.operands, have.operands[::-1])[: 1 + swaps]:
                ways = [pairs]
                for p, f in zip(want.operands, operands, strict=True):
                    ways = [more for way in ways for more in self.matches(p, f, way)]
                yield from ways
        if len(want.operands) == 2 and want.op in _BY_OPERAND:
            for rest, optional in (want.operands, want.operands[::-1]):
                if core(optional) in self.omissible:
                    yield from self.matches(rest, found, pairs[:-1])

    def numbers(self, pairs: Pairs) -> Iterator[dict[str, Any]]:
        """Constants to try: for each number, what the graph has where the example's stood."""
        seen: list[tuple[Any, Any]] = []
        for pattern, found in pairs:
            seen += zip(pattern.shape[::-1], found.shape[::-1], strict=False)
            constants = zip(core(pattern).constants, core(found).constants, strict=False)
            seen += ((p[1], f[1]) for p, f in constants if p[0] == f[0] != "output")
        choices = {}
        for name, example in self.constants.items():
            kinds = {int: (int,), float: (int, float)}.get(type(example), ())
            others = [f for p, f in seen if type(f) in kinds and type(p) in kinds and p == example]
            choices[name] = [*dict.fromkeys([*others, example])] if others else [example]
        products = itertools.product(*choices.values())
        return (dict(zip(choices, values, strict=True)) for values in products)


def chain(term: Term) -> Iterator[tuple[Term, bool]]:
    """The term, then each under its casts and views, with whether it is transposed on the way."""
    transposed = False
    yield term, transposed
    while term.op in (CAST, PERMUTE, RESHAPE):
        term, transposed = term.operands[0], transposed != (term.op == PERMUTE)
        yield term, transposed


def core(term: Term) -> Term:
    while term.op in (CAST, PERMUTE, RESHAPE):
        term = term.operands[0]
    return term


def traced(terms: Terms, spelling: Spelling, arguments: Arguments) -> tuple[Term, ...]:
    with pins.added(REFERENCE), terms.tracing():
        return tuple(map(terms.of, validation.as_tuple(spelling(arguments))))


def of(entry: Entry, device: torch.device) -> list[Pattern]:
    return _patterns(entry, device, (entry.spellings, entry.samples, entry.fake))


@functools.lru_cache(maxsize=256)
def _patterns(entry: Entry, device: torch.device, _declaration: Any) -> list[Pattern]:
    patterns, forms = [], set()
    spellings = (Spelling(entry.reference, tuple(entry.defaults)), *entry.spellings)
    with _torch.on_real_tensors(), _torch.autocast_disabled(), torch.no_grad():
        samples = [
            s for s in draw(entry, Maker()) if all(map(Tensor.numel, tensors_among(s).values()))
        ]
        with graphs.FakeTensorMode(allow_non_fake_inputs=True):
            for spelling, sample in itertools.product(spellings, samples):
                for example in _variants(entry, spelling, validation.stand_ins(sample, device)):
                    form = spelling, repr([_kind(name, x, entry) for name, x in example.items()])
                    if (
                        form not in forms
                        and spelling.fits(entry, example)
                        and _is_valid(entry, example)
                    ):
                        forms.add(form)
                        patterns.append(_pattern(entry, spelling, example))
    return patterns


def _is_valid(entry: Entry, arguments: Arguments) -> bool:
    try:
        validation.check_types(entry, arguments)
        validation.fake_outputs(entry, arguments)
    except ValueError:
        return False
    return True


def _kind(name: str, x: Any, entry: Entry) -> Any:
    """What, of an argument, decides which operations a formula makes."""
    if isinstance(x, Tensor):
        return x.ndim
    return x > 0 if name == entry.dropout else type(x) if type(x) in (int, float) else x


def _variants(entry: Entry, spelling: Spelling, sample: Arguments) -> Iterator[Arguments]:
    """The sample, with optional tensors left out, flags flipped and dropout on and off."""
    omissible = set[str]()
    if spelling.fits(entry, sample):
        whole = _pattern(entry, spelling, sample)
        omissible = {whole.inputs[term] for term in whole.omissible}
    switches: dict[str, tuple[Any, Any]] = {}
    for name, x in sample.items():
        if isinstance(x, bool):
            switches[name] = x, not x
        elif isinstance(x, Tensor) and _is_optional(entry, name) and name not in omissible:
            switches[name] = x, None
        elif name == entry.dropout:
            switches[name] = 0.0, 0.3125
    names = list(switches)[:_MOST_SWITCHES]
    for values in itertools.product(*(switches[name] for name in names)):
        yield {**sample, **dict(zip(names, values, strict=True))}


def _is_optional(entry: Entry, name: str) -> bool:
    return entry.types[name].startswith("Optional")


def _pattern(entry: Entry, spelling: Spelling, example: Arguments) -> Pattern:
    terms, tensors = Terms(), tensors_among(example)
    inputs = {terms.of(x): name for name, x in tensors.items()}
    constants = {name: x for name, x in example.items() if name not in tensors}
    outputs = traced(terms, spelling, example)
    omissible = {term for term, name in inputs.items() if _is_optional(entry, name)}
    pending, seen = [*map(core, outputs)], set[Term]()
    while pending:
        if (term := pending.pop()) not in seen:
            seen.add(term)
            pending += map(core, term.operands)
            if not (term.op in _BY_OPERAND and len(term.operands) == 2):
                omissible.difference_update(map(core, term.operands))
    return Pattern(spelling, constants, inputs, outputs, frozenset(omissible & seen))

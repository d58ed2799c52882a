"""Says in a few words what each integer input is, and turns a user's words into rules."""

import re
from collections.abc import Mapping, Sequence

from opsreg.errors import ArgumentError
from opsreg.export.manifest.rules import Part, Relation, Rule
from opsreg.export.manifest.sizes import Size

Shapes = Mapping[str, tuple[Size | None, ...]]

UNCHECKED = "unchecked"
_ROLE = r"(offsets|lengths)(?: of (\w+))?|ids below (\d+)|unchecked"
_ZERO = Size(0, {})


def role_of(name: str, rules: Sequence[Rule], shapes: Shapes) -> str | None:
    own = [rule for rule in rules if rule.inputs == {name}]

    def limits(part: Part) -> list[Size]:
        return [r.limit for r in own if r.terms == ((part, 1),) and r.relation != ">="]

    def of(part: Part) -> str:
        others = (n for n, shape in shapes.items() if n != name and shape)
        return next((f" of {n}" for n in others if shapes[n][0] in limits(part)), "")

    if any(dict(rule.terms) == dict(_steps(name)) for rule in own):
        return f"offsets{of(Part(name, start=-1))}"
    involved = [rule for rule in rules if name in rule.inputs]
    if any(len(rule.terms) > 1 or rule.terms[0][0].kind != "each" for rule in involved):
        return f"lengths{of(Part(name, 'sum'))}"
    if last := next(iter(limits(Part(name))), None):
        return f"ids below {Size(last.constant + 1, last.factors)}"
    return "ids" if involved else None


def overridden(
    rules: Sequence[Rule], roles: Mapping[str, str], shapes: Shapes, integers: Sequence[str]
) -> list[Rule]:
    """A role replaces the rules on its input alone. Those between inputs stay, unless unchecked."""
    for name, role in roles.items():
        if name not in integers:
            listed = ", ".join(integers) or "none"
            raise ArgumentError(f"roles names {name!r}, but the integer inputs are {listed}")
        others = (rule for rule in rules if rule.inputs != {name})
        kept = (rule for rule in others if role != UNCHECKED or name not in rule.inputs)
        rules = [*_rules_of(name, role, shapes), *kept]
    return list(rules)


def _rules_of(name: str, role: str, shapes: Shapes) -> list[Rule]:
    if not isinstance(role, str) or (said := re.fullmatch(_ROLE, role)) is None:
        raise ArgumentError(
            f"the role of {name} is {role!r}, but must be 'offsets', 'offsets of INPUT', "
            "'lengths', 'lengths of INPUT', 'ids below N' or 'unchecked'"
        )
    kind, owner, count = said.groups()
    rows = next(iter(shapes.get(owner, ())), None)
    if owner and rows is None:
        raise ArgumentError(f"the role of {name} is {role!r}, but no input {owner} has rows")
    if kind and len(shapes[name]) != 1:
        raise ArgumentError(f"{name} has {len(shapes[name])} axes, but {kind} must have 1")

    def rule(part: Part, relation: Relation, limit: Size) -> Rule:
        return Rule(((part, 1),), relation, limit, f"declared as {role}")

    if kind == "offsets":
        rules = [rule(Part(name, stop=1), ">=", _ZERO)]
        rules.append(Rule(_steps(name), ">=", _ZERO, rules[0].why))
        return rules + ([rule(Part(name, start=-1), "<=", rows)] if rows else [])
    rules = [] if role == UNCHECKED else [rule(Part(name), ">=", _ZERO)]
    if rows:
        rules.append(rule(Part(name, "sum"), "==", rows))
    if count:
        rules.append(rule(Part(name), "<=", Size(int(count) - 1, {})))
    return rules


def _steps(name: str) -> tuple[tuple[Part, int], ...]:
    return (Part(name, start=1), 1), (Part(name, stop=-1), -1)

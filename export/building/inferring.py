"""Infers rules for a program's integer inputs from the ops and the lookups that they reach."""

import math
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from opsreg import _torch
from opsreg._torch import graphs
from opsreg.export.building.forms import ONE, RAMP, Follower, Form, is_integer
from opsreg.export.manifest.rules import Part, Relation, Rule
from opsreg.export.manifest.sizes import Size
from opsreg.registry.entry import ENTRIES, Bound, Entry

_FLIPPED: dict[Relation, Relation] = {"<=": ">=", ">=": "<=", "==": "=="}
_ALWAYS_RUN = "wrap_with_autocast", "wrap_with_set_grad_enabled"


def infer(program: torch.export.ExportedProgram, symbols: Mapping[str, str]) -> list[Rule]:
    graph, signature = program.graph, program.graph_signature
    if (mode := graphs.fake_mode_of(graph)) is None:
        return []
    follower = Follower(symbols, graphs.written_storages(graph))
    for node in graph.find_nodes(op="placeholder"):
        constant = program.constants.get(signature.inputs_to_lifted_tensor_constants.get(node.name))  # type: ignore[arg-type]
        if node.name in signature.user_inputs and is_integer(graphs.value(node)):
            follower.start(node.name, graphs.value(node))
        elif isinstance(constant, torch.Tensor) and is_integer(constant) and constant.numel() == 1:
            follower.note(graphs.value(node), follower.forms(int(constant)))
    with mode, graphs.without_guards(mode):
        return pruned(list(_rules(graph, follower)))


def pruned(rules: list[Rule]) -> list[Rule]:
    """Without those that another plainly implies. Simple ones come first, for their messages."""
    kept: list[Rule] = []
    for rule in rules:
        if not any(_implies(other, rule) for other in kept):
            kept = [*(other for other in kept if not _implies(rule, other)), rule]
    natural = {
        rule.terms[0][0]
        for rule in kept
        if len(rule.terms) == 1 and rule.relation == ">=" and _is_natural(rule.limit)
    }

    def is_trivial(rule: Rule) -> bool:
        if rule.relation != ">=" or rule.limit.factors or rule.limit.constant > 0:
            return False
        is_own = len(rule.terms) == 1 and rule.terms[0][0] == Part(rule.terms[0][0].input)
        return not is_own and all(f > 0 and Part(p.input) in natural for p, f in rule.terms)

    needed = (rule for rule in kept if not is_trivial(rule))
    return sorted(needed, key=lambda rule: (len(rule.inputs), not rule.is_range))


def _is_natural(size: Size) -> bool:
    return size.constant >= 0 and not size.factors


def _implies(rule: Rule, other: Rule) -> bool:
    if dict(rule.terms) != dict(other.terms) or rule.limit.factors != other.limit.factors:
        return False
    holds = {"<=": operator.le, ">=": operator.ge, "==": operator.eq}[other.relation]
    is_alike = rule.relation in (other.relation, "==")
    return is_alike and holds(rule.limit.constant, other.limit.constant)


def _rules(graph: Graph, follower: Follower) -> Iterator[Rule]:
    for node in graph.nodes:
        target: Any = node.target
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), graphs.value)
        if target is operator.getitem and isinstance(args[0], tuple | list):
            follower.note(graphs.value(node), follower.forms(args[0][args[1]]))
        elif graphs.is_higher_order(target) and target.name() in _ALWAYS_RUN:
            yield from _rules_inside(node, follower)
        elif _torch.is_operator(target):
            given = graphs.named_arguments(target, args, kwargs)
            name = graphs.bare_name(target)
            with follower:
                entry = ENTRIES.get(name)
                bounds = list(_of_op(entry, given) if entry else _of_lookup(name, given, node))
            for bound in bounds:
                yield from _as_rules(bound, follower)
            follower.follow(target, args, kwargs, graphs.value(node))


def _rules_inside(node: Node, follower: Follower) -> Iterator[Rule]:
    at, inner = next(iter(graphs.subgraphs(node).items()))
    for outer, own in zip(node.args[at + 1 :], inner.find_nodes(op="placeholder"), strict=True):
        if isinstance(outer, Node):
            follower.note(graphs.value(own), follower.forms(graphs.value(outer)))
    yield from _rules(inner, follower)
    results = _torch.pytree.tree_leaves(inner.output_node().args)
    for own, outer in zip(results, _torch.pytree.tree_leaves(graphs.value(node)), strict=False):
        if isinstance(own, Node):
            follower.note(outer, follower.forms(graphs.value(own)))


def _of_op(entry: Entry, given: dict[str, Any]) -> Iterator[Bound]:
    """A bound's `name` is here what its lower end is, and `what` its upper end."""
    op, arguments = (
        entry.name.removeprefix("opsreg::"),
        entry.bind((), {n: given[n] for n in entry.defaults}),
    )
    for name, limits in entry.offsets_in(arguments).items():
        offsets = arguments[name]
        is_listed = name in entry.jagged  # Others have no leading 0, so may have no entry.
        first, last = (offsets[0], offsets[-1]) if is_listed else (offsets, offsets)
        yield Bound(f"the start of {op}'s {name}", first, None, "")
        yield Bound(f"a length in {op}'s {name}", offsets.diff(), None, "")
        for most, what in limits:
            yield Bound("", last, most, what.replace("rows of ", f"rows of {op}'s "), least=None)
    for bound in entry.call(entry.bounds, arguments) if entry.bounds else ():
        yield bound._replace(name=f"{bound.name} in {op}", what=f"{bound.what} in {op}")


def _of_lookup(name: str, given: dict[str, Any], node: Node) -> Iterator[Bound]:
    module = str([("",), *(node.meta.get("nn_module_stack") or {}).values()][-1][0])
    place = module or name.removeprefix("aten::")

    def rows(ids: Any, count: Any, least: Any = 0) -> Bound:
        return Bound(f"the first row of {place}", ids, count - 1, f"the last row of {place}", least)

    match name.removeprefix("aten::"):
        case "embedding":
            yield rows(given["indices"], given["weight"].shape[0])
        case "embedding_bag":
            offsets, ids = given["offsets"], given["indices"]
            yield rows(ids, given["weight"].shape[0])
            yield Bound("", offsets[:1], 0, f"the start of {place}'s offsets")
            yield Bound(f"a length in {place}'s offsets", offsets[1:] - offsets[:-1], None, "")
            yield Bound("", offsets[-1:], ids.shape[0], f"the ids of {place}", least=None)
        case "index_select" | "gather" if given["self"].ndim:
            yield rows(given["index"], given["self"].shape[given["dim"]])
        case "one_hot" if given["num_classes"] != -1:
            yield rows(given["self"], given["num_classes"])
        case "index" if all(x is None or x.dtype in _INDICES for x in given["indices"]):
            for ids, count in zip(given["indices"], given["self"].shape, strict=False):
                yield rows(ids, count, -count)


_INDICES = torch.int32, torch.int64


def _as_rules(bound: Bound, follower: Follower) -> Iterator[Rule]:
    if not is_integer(bound.values):
        return
    ends: list[tuple[Any, Relation, str]] = [
        (bound.least, ">=", bound.name),
        (bound.most, "<=", bound.what),
    ]
    if (least := follower.exact(bound.least)) and least == follower.exact(bound.most):
        ends = [(bound.most, "==", bound.what)]
    for end, relation, why in ends:
        for form in follower.summed(bound.values, end, -1) if end is not None else ():
            if rule := rule_of(form, relation, why):
                yield rule


def rule_of(form: Form, relation: Relation, why: str) -> Rule | None:
    """That `form` stands in `relation` to 0."""
    parts = {key: f for key, f in form.terms.items() if isinstance(key, Part)}
    if not parts or RAMP in form.terms:
        return None
    sign = 1 if max(parts.values()) > 0 else -1
    if len(parts) == len(form.terms) and relation == "<=" and min(parts.values()) < 0:
        sign = -1  # So that a - b >= 0 and b - a <= 0 are one rule.
    divisor = sign * math.gcd(*form.terms.values())
    sizes = {key: -f // divisor for key, f in form.terms.items() if isinstance(key, str)}
    terms = sorted(((part, f // divisor) for part, f in parts.items()), key=lambda t: t[1] < 0)
    limit = Size(sizes.pop(ONE, 0), sizes)
    return Rule(tuple(terms), relation if sign > 0 else _FLIPPED[relation], limit, why)

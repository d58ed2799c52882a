"""Finds the regions of a graph that are an op, and replaces them."""

import itertools
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from opsreg import _torch
from opsreg._torch import graphs, subclasses
from opsreg.errors import RouteError
from opsreg.lowering import autocast, dispatch, freshness, validation
from opsreg.lowering.rewriting import patterns
from opsreg.lowering.rewriting.patterns import Pairs, Pattern, chain, core
from opsreg.lowering.rewriting.reading import Reading, form, is_number
from opsreg.lowering.rewriting.terms import plain
from opsreg.registry.call import Arguments, Mode
from opsreg.registry.entry import ENTRIES, REFERENCE, Entry

_MOST_TRIES, _MOST_PROOFS = 256, 12
"""For each pattern and root: the arguments proposed, and those that fit and so are traced."""
_BYSTANDERS = (operator.getitem, torch.ops.aten._assert_tensor_metadata.default)

Source = tuple[Node, bool]
"""A tensor argument's node, and whether the op takes its transpose."""


@dataclass(frozen=True)
class Rewrite:
    entry: Entry
    route: str
    sources: dict[str, Source]
    constants: Arguments
    outputs: tuple[Node, ...]
    copies: tuple[bool, ...]
    """Whether each output has to be made contiguous, as it was."""
    region: tuple[Node, ...]
    """The nodes that go, in order."""
    before: Node


def rewritable() -> list[Entry]:
    """The ops that are looked for by default. Others ask something of their tensors' values."""
    plain = (entry for entry in ENTRIES.values() if entry.is_flat and not entry.asks_of_values)
    return [e for e in plain if e.kernels and e.samples and e.outputs and not e.mutates]


def find(graph: Graph, mode: Mode, entries: Iterable[Entry] | None = None) -> list[Rewrite]:
    """Rewrites that share no node, the larger first. The graph is Dynamo's or export's."""
    if (fake_mode := graphs.fake_mode_of(graph)) is None:
        return []
    if any(map(subclasses.is_transformed, graphs.tensors_in([*map(graphs.value, graph.nodes)]))):
        return []
    found: list[Rewrite] = []
    with fake_mode, graphs.without_guards(fake_mode), graphs.with_symbolic_composites():
        reading = Reading(graph)
        for entry in rewritable() if entries is None else entries:
            for root in (node for node in reading.modes if node in reading.term):
                found += _rewrites(reading, entry, root, mode)
    chosen, taken = [], set[Node]()
    for one in sorted(found, key=lambda one: -len(one.region)):
        if taken.isdisjoint(one.region):
            chosen.append(one)
            taken.update(one.region)
    return chosen


def rewrite(graph: Graph, mode: Mode, entries: Iterable[Entry] | None = None) -> None:
    with freshness.paused():
        rewrites, replaced = find(graph, mode, entries), dict[Node, Node]()
    for one in sorted(rewrites, key=lambda one: one.before):
        numbers = (graphs.value(source) for node in one.region for source in node.all_input_nodes)
        for number in (x for x in numbers if isinstance(x, torch.SymFloat)):
            float(number)  # Guards on the value that was matched.
        with graph.inserting_before(one.before):
            replaced |= _insert(graph, one, replaced)
    for old, new in replaced.items():
        old.replace_all_uses_with(new)
    for node in sorted((node for one in rewrites for node in one.region), reverse=True):
        graph.erase_node(node)
    graph.lint()


def _proposals(
    reading: Reading, pattern: Pattern, root: Node
) -> Iterator[tuple[dict[str, Source], Arguments]]:
    for first in pattern.matches(pattern.outputs[0], reading.term[root]):
        pairs = _with_other_outputs(reading, pattern, root, first)
        choices = _sources(reading, pattern, pairs)
        for constants in pattern.numbers(pairs):
            for sources in _likeliest_first(choices):
                yield sources, constants


def _likeliest_first(choices: dict[str, list[Source]]) -> Iterator[dict[str, Source]]:
    """Every way to pick, starting near those that take all inputs after their casts, or before."""
    open_names = [name for name, sources in choices.items() if len(sources) > 1]
    for count, end in itertools.product(range(len(open_names) + 1), (0, -1)):
        for names in itertools.combinations(open_names, count):
            picks = (
                [s for s in sources if (s is sources[end]) != (name in names)]
                for name, sources in choices.items()
            )
            yield from (dict(zip(choices, one, strict=True)) for one in itertools.product(*picks))


def _rewrites(reading: Reading, entry: Entry, root: Node, mode: Mode) -> Iterator[Rewrite]:
    """Of the op, with `root` as its first output."""
    tried, proven, known = set(), set(), patterns.of(entry, reading.values[root].device)

    def candidates(pattern: Pattern) -> Iterator[Rewrite | None]:
        for sources, given in itertools.islice(_proposals(reading, pattern, root), _MOST_TRIES):
            constants = {**given, **{n: None for n in pattern.inputs.values() if n not in sources}}
            key = pattern.spelling, tuple(sources.items()), repr(constants)
            if key in tried or frozenset(sources.items()) in proven:
                continue
            tried.add(key)
            with reading.modes[root].restored():
                arguments = entry.bind(
                    (), {**constants, **{n: reading.tensor(*s) for n, s in sources.items()}}
                )
                if (routed := _routed(entry, arguments, reading.values[root], mode)) is None:
                    continue
                one = _proven(reading, entry, pattern, root, sources, arguments, *routed)
            yield one

    for pattern in known.copy():
        if one := next(filter(None, itertools.islice(candidates(pattern), _MOST_PROOFS)), None):
            proven.add(frozenset(one.sources.items()))
            known.sort(key=lambda other: other is not pattern)  # A model repeats its layers.
            yield one


def _with_other_outputs(reading: Reading, pattern: Pattern, root: Node, first: Pairs) -> Pairs:
    """Adds every match of the later outputs, among what is computed from the same inputs."""
    if len(pattern.outputs) == 1:
        return first
    inputs = {core(found) for p, found in first if core(p) in pattern.inputs}
    frontier, near = [n for term in inputs for n in reading.nodes.get(term, ())], set[Node]()
    for _ in range(4 * len(first) + 8):
        frontier = [u for n in frontier for u in n.users if u in reading.modes and u not in near]
        near.update(frontier)
        frontier = list(dict.fromkeys(frontier))
    pairs = first
    for output, node in itertools.product(pattern.outputs[1:], sorted(near & reading.term.keys())):
        for more in pattern.matches(output, reading.term[node], first):
            pairs += more[len(first) :]
    return pairs


def _sources(reading: Reading, pattern: Pattern, pairs: Pairs) -> dict[str, list[Source]]:
    choices: dict[str, dict[Source, None]] = {name: {} for name in pattern.inputs.values()}
    for want, found in pairs:
        *_, (inner, wanted) = chain(want)
        if inner in pattern.inputs:
            for term, had in chain(found):
                if nodes := reading.nodes.get(term):
                    transposed = wanted != had and len(term.shape) == 2
                    choices[pattern.inputs[inner]][nodes[0], transposed] = None
    omissible = {pattern.inputs[term] for term in pattern.omissible}
    return {name: list(found) for name, found in choices.items() if found or name not in omissible}


def _routed(
    entry: Entry, arguments: Arguments, result: torch.Tensor, mode: Mode
) -> tuple[str, tuple[torch.Tensor, ...]] | None:
    """The route and the fake's outputs, if a kernel would give something like `result`."""
    try:
        cast = autocast.cast(entry, arguments)
        with _torch.autocast_disabled():
            validation.check_types(entry, cast)
            made = validation.fake_outputs(entry, cast)
    except (ValueError, RuntimeError):  # The proposed arguments do not fit together.
        return None
    if form(made[0]) != form(result):
        return None
    try:
        route = dispatch.explain(entry, arguments, None, mode).route
    except RouteError:  # A pin that cannot run this call is no reason to refuse the model.
        return None
    return None if route == REFERENCE else (route, made)


def _proven(
    reading: Reading, entry: Entry, pattern: Pattern, root: Node, sources: dict[str, Source],
    arguments: Arguments, route: str, made: tuple[torch.Tensor, ...],
) -> Rewrite | None:  # fmt: skip
    """The rewrite, if the formula on these arguments is the graph's."""
    try:
        terms = patterns.traced(reading.terms, pattern.spelling, arguments)
    except (ValueError, RuntimeError, IndexError):
        return None
    if terms[0] is not reading.term[root] or not all(term in reading.nodes for term in terms):
        return None
    outputs = (root, *(reading.nodes[term][0] for term in terms[1:]))
    copies = _copies(made, [reading.values[node] for node in outputs])
    inputs = {reading.term[node] for node, _ in sources.values()}
    place = _place(reading, outputs, inputs, [node for node, _ in sources.values()])
    if copies is None or place is None or len(set(outputs)) < len(outputs):
        return None
    constants = {name: x for name, x in arguments.items() if name not in sources}
    return Rewrite(entry, route, sources, constants, outputs, copies, *place)


def _copies(made: tuple[torch.Tensor, ...], old: list[torch.Tensor]) -> tuple[bool, ...] | None:
    """None if a result of the op cannot stand for the old one, whose users may view it."""
    copies = []
    for new, was in zip(made, old, strict=True):
        copies.append(plain(new.stride()) != plain(was.stride()))
        if form(new) != form(was) or (copies[-1] and not was.is_contiguous()):
            return None
    return tuple(copies)


def _place(
    reading: Reading, outputs: tuple[Node, ...], inputs: set[Any], sources: list[Node]
) -> tuple[tuple[Node, ...], Node] | None:
    """The nodes between the inputs and the outputs, and where the op can stand for them."""
    region, pending, edge = set[Node](), list(outputs), set(sources)
    while pending:
        node = pending.pop()
        if reading.term.get(node) in inputs:
            edge.add(node)
        elif node not in region and not is_number(node):
            region.add(node)
            pending += node.all_input_nodes
    # Autocast may change inside, since the casts that it makes are among the terms.
    modes = reading.modes[outputs[0]]
    if any(node not in reading.modes or reading.modes[node].grad != modes.grad for node in region):
        return None

    def is_spare(node: Node) -> bool:
        """Whether it is a size, an unused result or export's note of a dtype, that can go too."""
        kind = (
            is_number(node)
            or node in reading.unused
            or (node.target in _BYSTANDERS and not node.users)
        )
        return node.op != "output" and kind and all(u in region or is_spare(u) for u in node.users)

    pending = [user for node in region.difference(outputs) for user in node.users]
    while pending:
        if (node := pending.pop()) not in region:
            if not is_spare(node):
                return None
            region.add(node)
            pending += node.users
    start = min(reading.position[node] for node in region)
    last_input = max(reading.position[node] for node in sources)
    alike = (node for node in region if reading.modes.get(node) == modes)
    before = min((node for node in alike if reading.position[node] > last_input), default=None)
    users = (user for node in outputs for user in node.users if user not in region)
    if before is None or not region.issuperset(outputs) or any(user < before for user in users):
        return None
    if any(reading.is_written_after(node, start) for node in region):
        return None
    # An input may be an earlier node with the same term as the one that the region reads.
    for node in edge:
        is_read = node in sources and not region.isdisjoint(node.users)
        if reading.is_written_after(node, start if is_read else reading.position[node]):
            return None
    return tuple(sorted(region)), before


def _follow(entry: Entry, given: Any, fake_mode: Any) -> None:
    """Dynamo never met this call, so has not told the caches of it."""
    with fake_mode, torch.enable_grad():
        freshness.follow(entry, entry.bind((), given), partial(dispatch.run, entry))


def _insert(graph: Graph, one: Rewrite, replaced: dict[Node, Node]) -> dict[Node, Node]:
    key = "example_value" if "example_value" in one.outputs[0].meta else "val"

    def call(target: Any, args: tuple[Any, ...], value: Any, kwargs: Any = None) -> Node:
        node = graph.call_function(target, args, kwargs)
        origin = ("stack_trace", "nn_module_stack")
        node.meta = {k: v for k, v in one.outputs[0].meta.items() if k in origin} | {key: value}
        return node

    given = dict(one.constants)
    for name, (node, transposed) in one.sources.items():
        given[name] = replaced.get(node, node)
        if transposed:
            given[name] = call(torch.ops.aten.t.default, (given[name],), graphs.value(node).t())
    values = tuple(graphs.value(node) for node in one.outputs)
    namespace, name = one.entry.name.split("::")
    overload = getattr(getattr(torch.ops, namespace), name).default
    if key == "example_value":
        _follow(one.entry, torch.fx.map_arg(given, graphs.value), graphs.fake_mode_of(graph))
    args = tuple(given.pop(name) for name in one.entry.positional)
    op = call(overload, args, values if len(values) > 1 else values[0], given)
    new = {}
    for index, (old, copy) in enumerate(zip(one.outputs, one.copies, strict=True)):
        new[old] = call(operator.getitem, (op, index), values[index]) if len(values) > 1 else op
        if copy:
            new[old] = call(torch.ops.aten.contiguous.default, (new[old],), values[index])
    return new

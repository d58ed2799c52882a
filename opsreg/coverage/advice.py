"""What would make a model faster that no tracer complains of, with the time that it might save."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from opsreg.coverage import estimates
from opsreg.coverage.eager import Seen, finding
from opsreg.coverage.estimates import Card, Step
from opsreg.coverage.results import Finding, Timing
from opsreg.export.building.sources import Place
from opsreg.lowering.wrapping import obstacles
from opsreg.registry.call import Call
from opsreg.registry.routing import Decision
from opsreg.targets import Target

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
_UNALIGNED = 6
"""How many times as long a 16-bit product takes whose rows are not multiples of 16 bytes."""


def of_model(steps: Sequence[Step], target: Target, place: Place, compiled: bool) -> list[Finding]:
    """`steps` are those of an eager run, with one for each op that takes a kernel."""
    card, left = estimates.card_of(target), estimates.fused(steps)
    eager_ms = estimates.wall_ms(steps, card, estimates.EAGER_CALL)
    compiled_ms = estimates.wall_ms(left, card, estimates.COMPILED_CALL)
    found = list(_attention_by_hand(steps, card))
    if not compiled and len(left) < len(steps):
        reason = f"eager code launches {len(steps)} kernels, which fuse into about {len(left)}"
        found.append(finding(place, reason, "use torch.compile", eager_ms - compiled_ms))
    if target.arch and (idle := compiled_ms - estimates.device_ms(left, card)) > 0:
        reason = "even compiled, the GPU would wait for the host to launch its kernels"
        remedy = 'compile with mode="reduce-overhead" for CUDA graphs, or take a larger batch'
        found.append(finding(place, reason, remedy, idle))
    if target.arch:
        found += (*_in_float32(left, card), *_unaligned(left, card))
    return found


def by_line(steps: Sequence[Step], target: Target) -> tuple[Timing, ...]:
    """The eager time of the kernels, worst first."""
    totals, card = Counter[tuple[str, str]](), estimates.card_of(target)
    for one in steps:
        totals[one.name, one.place.source] += one.ms(card)  # type: ignore[assignment]
    return tuple(Timing(name, source, None, ms) for (name, source), ms in totals.most_common())


def of_reference(seen: Seen, steps: Sequence[Step], decision: Decision) -> Finding | None:
    """An op that takes its reference in compiled code, beside one kernel that keeps all on chip."""
    card, first = estimates.card_of(seen.call.target), next(iter(decision.objections), None)
    ms = estimates.device_ms(estimates.fused(steps), card) - seen.as_one_step().ms(card)
    if ms <= 0 or decision.reason == "pinned" or (first and not seen.call.target.arch):
        return None
    reason = f"{seen.entry.name} takes its reference"
    if first is None:
        return finding(seen.place, f"{reason}, as it has no kernel", "add one", ms)
    last = decision.objections[-1]  # Of the kernel that asks the least.
    return finding(seen.place, f"{reason}, not {last.kernel}: {last.reason}", last.remedy, ms)


def of_opaque(seen: Seen, call: Call, route: str) -> Finding | None:
    """What a wrapped route costs that the compiler cannot see into."""
    kernel = next((k for k in seen.entry.kernels if k.name == route and k.is_wrapped), None)
    if kernel is None or (obstacle := obstacles.find(seen.entry, kernel, call)) is None:
        return None
    costs, ms = "nothing fuses into it", 0.0
    if not obstacle.is_traced:
        costs, ms = f"{costs}, it runs in Python and it splits a CUDA graph", estimates.OPAQUE_CALL
    if call.needs_grad and not obstacle.is_traced:
        costs, ms = f"{costs}; it keeps {seen.moved / 2**20:.3g} MiB for the backward", 2 * ms
    reason = f"{seen.entry.name}'s route {route!r} is opaque, since {obstacle.reason}. So {costs}"
    return finding(seen.place, reason, "give it a route that only allocates and launches", ms)


def _in_float32(steps: Sequence[Step], card: Card) -> Iterator[Finding]:
    wide = [one for one in steps if one.kind != "fusable" and one.dtype == torch.float32]
    narrow = [replace(one, dtype=torch.bfloat16, moved=one.moved / 2) for one in wide]
    if (ms := estimates.device_ms(wide, card) - estimates.device_ms(narrow, card)) > 0:
        place = max(wide, key=lambda one: one.ms(card)).place
        remedy = "cast the model to bfloat16, or use torch.autocast, if its accuracy allows"
        yield finding(place, "products run in float32, the heaviest here", remedy, ms)


def _unaligned(steps: Sequence[Step], card: Card) -> Iterator[Finding]:
    for one in (one for one in steps if one.name in _PRODUCTS and one.dtype.itemsize == 2):
        if odd := [n for n in (one.shapes[-3][-1], one.shapes[-1][-1]) if n % 8 and n > 8]:
            reason = f"a product has an axis of {odd[0]}, which is slow unless Inductor pads it"
            remedy = f"pad that axis to {odd[0] + -odd[0] % 8}"
            yield finding(one.place, reason, remedy, (_UNALIGNED - 1) * one.ms(card))


def _attention_by_hand(steps: Sequence[Step], card: Card) -> Iterator[Finding]:
    """A softmax between the product that makes its scores and one that takes them."""
    products = [n for n, one in enumerate(steps) if one.kind == "product"]
    for start, end in itertools.pairwise(products):
        first, last = steps[start], steps[end]
        softmax = next((one for one in steps[start:end] if one.name == "_softmax"), None)
        if softmax is None or "bmm" not in first.name or last.name != "bmm":
            continue
        scores = math.prod(softmax.shapes[-1])
        if math.prod(first.shapes[-1]) == scores == math.prod(last.shapes[0]):
            ms = estimates.traffic_ms(4 * scores * first.dtype.itemsize, card)
            remedy = "use torch.nn.functional.scaled_dot_product_attention"
            yield finding(softmax.place, "attention writes its scores to memory", remedy, ms)

"""Launches a kernel's built binaries directly, without the lookups of `kernel[grid]`."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from opsreg._triton import tl, triton
from opsreg.launching import numbers
from opsreg.launching.groups import leaves, mapped
from opsreg.launching.launches import Launch, with_scratch

_TRITONS_RUN = triton.JITFunction.run
_PLAIN = torch.Tensor, int, float, type(None), tl.constexpr


def is_unwatched() -> bool:
    """Whether no profiler, test or simulation expects to see Triton launch."""
    hooks = triton.knobs.runtime.launch_enter_hook
    return triton.JITFunction.run is _TRITONS_RUN and not getattr(hooks, "calls", True)


class Binaries(dict[tuple[Any, ...], tuple[Any, ...]]):
    """Those of one launch in a replay, by what Triton specialises them on."""

    def __init__(self, launch: Launch) -> None:
        self._launch = replace(launch, grid=(), args=())

    def through_triton(self, key: Any, grid: tuple[int, ...], args: tuple[Any, ...]) -> None:
        binary = replace(self._launch, grid=grid, args=args).make()
        if binary is not None and is_unwatched() and not self._launch.kernel.pre_run_hooks:
            run = binary.run  # This loads it, and so sets `function`.
            if binary.metadata.global_scratch_size:
                run = functools.partial(with_scratch, run)
            self[key] = (
                run,
                triton.runtime.driver.active.get_current_device(),
                binary.function,
                binary.packed_metadata,
            )


def can_be_replayed(launch: Launch) -> bool:
    """Of a bound launch. A descriptor made on the host would hold an address."""
    pairs = zip(launch.kernel.params, launch.args, strict=True)
    given = [x for parameter, group in pairs if not parameter.is_constexpr for x in leaves(group)]
    return any(map(torch.is_tensor, given)) and all(isinstance(x, _PLAIN) for x in given)


def with_fixed_constants(launch: Launch) -> Launch:
    """Of a bound launch."""

    def if_marked(x: Any) -> Any:
        return tl.constexpr(fixed(x.value)) if isinstance(x, tl.constexpr) else x

    def fixed(x: Any) -> Any:
        return mapped(lambda leaf: numbers.fixed(if_marked(leaf)), x)

    pairs = zip(launch.kernel.params, launch.args, strict=True)
    args = tuple(fixed(x) if p.is_constexpr else mapped(if_marked, x) for p, x in pairs)
    options, *ahead = ({n: fixed(x) for n, x in s.items()} for s in (launch.kwargs, *launch.ahead))
    return replace(launch, args=args, kwargs=options, ahead=ahead)


def python_for(launch: Launch, spell: Callable[[Any], str]) -> str:
    """What makes a bound launch in a replay. `spell` gives the expression for any value."""
    lines, pointers, integers = list[str](), list[str](), dict[str, bool]()
    round_ones: dict[str, None] = {}

    def bare(x: Any, is_specialized: bool) -> str:
        """As the binary takes it."""
        if isinstance(x, tuple):
            return f"({''.join(f'{bare(member, True)}, ' for member in x)})"
        if isinstance(x, torch.Tensor):
            pointers.append(name := f"p{len(pointers)}")
            lines.append(f"{name} = {spell(x)}.data_ptr()")
            return name
        if isinstance(x, numbers.Int) and not x.is_fixed:
            integers[x.name] = is_specialized or integers.get(x.name, False)
            round_ones.update({x.name: None} if is_specialized and x.value % 16 == 0 else {})
        return spell(x)

    pairs = zip(launch.kernel.params, launch.args, strict=True)
    args = ["None" if p.is_constexpr else bare(x, not p.do_not_specialize) for p, x in pairs]
    binaries, grid = spell(Binaries(launch)), ", ".join(map(spell, launch.grid))
    fixed = "stream_of(built[1]), built[2], built[3], None, None, None"
    return "\n".join([
        *lines,
        f"key = {_key(pointers, integers, [*round_ones])}",
        f"if direct and (built := {binaries}.get(key)):",
        f"    built[0]({grid}, {fixed}, {', '.join(args)})",
        f"else: {binaries}.through_triton(key, ({grid}), {spell(launch.args)})",
    ])  # fmt: skip


def _key(pointers: list[str], integers: dict[str, bool], round_ones: list[str]) -> str:
    """Triton tells apart 32 and 64 bits and, unless told not to, 1 and multiples of 16.

    The key is shorter when all is aligned and 32-bit, and what was round still is.
    """
    addresses, specialized = " | ".join(pointers), [n for n in integers if integers[n]]
    classes = {n: f"not {n} & 15, {n} == 1, " for n in specialized}
    unusual = (
        f"({' | '.join([addresses, *round_ones])}) & 15 or ({' | '.join(integers) or 0}) >> 31"
    )
    whole = [f"{p} & 15, " for p in pointers] + [f"{n} >> 31, " for n in integers]
    short = "".join(classes[n] for n in specialized if n not in round_ones)
    return f"({''.join([*whole, *classes.values()])}) if {unusual} else ({short})"

"""An optimizer's step on the rows that a batch used."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opsreg.declare import op
from opsreg.errors import ArgumentError
from opsreg.kernels.embedding import update
from opsreg.kernels.embedding.hashing import random_bits
from opsreg.kernels.embedding.runs import slot_runs
from opsreg.ops.embedding.rows import (
    WRITABLE,
    WRITTEN,
    expect_rows,
    read_rows,
    sample_cache,
    slot_bounds,
    wide,
    write_rows,
)
from opsreg.ops.expect import FLOATS, INTEGERS, at_least, one_of
from opsreg.ops.jagged.rows import take
from opsreg.registry.entry import Bound

_PRECISIONS = {torch.float16: (2.0**-10, 2.0**-24), torch.bfloat16: (2.0**-7, 2.0**-120)}
"""The distance between neighbouring values at 1, and the least that is told apart."""


def state_width(optimizer: str, dim: int) -> int:
    widths = {"sgd": 0, "rowwise_adagrad": 1, "adam": 2 * dim}
    one_of("optimizer", optimizer, widths)
    return widths[optimizer]


def check_settings(lr: float, eps: float, betas: tuple[float, float]) -> None:
    at_least("lr", lr, 0)
    at_least("eps", eps, 0)
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ArgumentError(f"the betas are {betas}, but must be two, from 0 to below 1")


@op("opsreg::embedding_update", mutates=WRITTEN, keep_dtype=("grads", "state", "cache_state"))
def embedding_update(
    weight: Tensor,
    slots: Tensor,
    grads: Tensor,
    *,
    lr: float,
    sources: Tensor | None = None,
    optimizer: str = "sgd",
    state: Tensor | None = None,
    step: Tensor | None = None,
    eps: float = 1e-8,
    beta1: float = 0.9,
    beta2: float = 0.999,
    rounding_seed: Tensor | None = None,
    cache: Tensor | None = None,
    cache_state: Tensor | None = None,
    lines: Tensor | None = None,
) -> None:
    """Steps the rows `slots` [N] of `weight` [buckets, size, D]. Slot -1 is skipped.

    Entry n has the gradient `grads[n]`, or `grads[sources[n]]`. Those of one slot are summed to g,
    in float32, and its row loses `lr` times:

    - for `"sgd"`, g;
    - for `"rowwise_adagrad"`, g / (√G + eps), where `state` [buckets, size, 1] sums mean(g²) as G;
    - for `"adam"`, m̂ / (√v̂ + eps), where `state` [buckets, size, 2 D] holds m and then v. The
      integer `step` [] counts from 1. Rows that are not named keep their moments.

    With the integer `rounding_seed` [], which should differ at each step, 16-bit rows are rounded
    stochastically, so that updates below their precision are not lost. A row that has a line in a
    cache, as `embedding_promote` describes, is read and written there alone.
    """
    size, dtype = weight.shape[1], wide(weight.dtype)
    slots, sources, ends = slot_runs(slots, weight.shape[0] * size, sources, grads.shape[0])
    grads = take(grads, sources, slots >= 0).to(dtype)
    g = grads.new_zeros(grads.shape).index_add(0, ends - 1, grads)
    is_last = ends - 1 == torch.arange(slots.shape[0], device=slots.device)
    slots = torch.where(is_last, slots.long(), -1)
    if state is not None:
        old = read_rows(state, cache_state, lines, slots)
        if step is None:
            new = old + g.square().mean(1, keepdim=True)
            g = g / (new.sqrt() + eps)
        else:
            m, v = old.chunk(2, dim=1)
            m, v = m.lerp(g, 1 - beta1), v.lerp(g.square(), 1 - beta2)
            first, second = ((1 - beta ** step.double()).to(dtype) for beta in (beta1, beta2))
            new, g = torch.cat([m, v], 1), m / first / ((v / second).sqrt() + eps)
        write_rows(state, cache_state, lines, slots, new)
    rows = read_rows(weight, cache, lines, slots).to(dtype) - lr * g
    if rounding_seed is not None and weight.dtype in _PRECISIONS:
        bits = random_bits((rounding_seed.long() << 32) + slots, weight.shape[2])
        rows = _rounded_at_random(rows, bits, *_PRECISIONS[weight.dtype])
    write_rows(weight, cache, lines, slots, rows.to(weight.dtype))


def _rounded_at_random(x: Tensor, bits: Tensor, precision: float, least: float) -> Tensor:
    power = (x.view(torch.int32) & 0x7F800000).view(torch.float32)
    unit = (power * precision).clamp(min=least)
    below = (x / unit).floor()
    return torch.where(x.isfinite(), (below + (x / unit - below > bits * 2**-24)) * unit, x)


@embedding_update.fake
def _(
    weight: Tensor,
    slots: Tensor,
    grads: Tensor,
    sources: Tensor | None,
    optimizer: str,
    state: Tensor | None,
    step: Tensor | None,
    rounding_seed: Tensor | None,
    **settings: Any,
) -> None:
    shapes = expect_rows(weight, slots, state, **settings)
    shapes.expect("grads", grads, "entries dim" if sources is None else "rows dim", FLOATS)
    shapes.expect("sources", sources, "entries", INTEGERS)
    shapes.expect("step", step, "", INTEGERS)
    shapes.expect("rounding_seed", rounding_seed, "", INTEGERS)
    check_settings(settings["lr"], settings["eps"], (settings["beta1"], settings["beta2"]))
    width = state_width(optimizer, weight.shape[2])
    if (state is None) != (optimizer == "sgd") or (state is not None and state.shape[2] != width):
        came = "None" if state is None else f"of shape {list(state.shape)}"
        need = f"{width} values for each row" if optimizer != "sgd" else "None"
        raise ArgumentError(f"state is {came}, but {optimizer} needs {need}")
    if (step is None) == (optimizer == "adam"):
        raise ArgumentError("step must be given for adam, and for no other optimizer")


@embedding_update.bounds
def _(grads: Tensor, sources: Tensor | None, step: Tensor | None, **rest: Any) -> Iterator[Bound]:
    yield from slot_bounds(**rest)
    yield Bound("sources", sources, grads.shape[0] - 1, "the last row of grads", least=-1)
    yield Bound("step", step, 2**53, "the most that is counted", least=1)


@embedding_update.kernel("triton", requires=WRITABLE, replay=True)
def _(optimizer: str, **given: Any) -> None:
    update.update(**given)


@embedding_update.samples
def _(make: Any) -> Iterator[Any]:
    def sample(optimizer: str, dim: int, slots: Tensor, rows: int | None = None) -> dict[str, Any]:
        state = make(3, 4, state_width(optimizer, dim)).abs().to(wide(make.dtype))
        return {
            **{"weight": make(3, 4, dim), "slots": slots, "lr": 0.25, "optimizer": optimizer},
            "grads": make(rows or len(slots), dim),
            "sources": rows and make.randint(-1, rows, slots.shape),
            "state": None if optimizer == "sgd" else state,
            "step": make.integers(3)[0] if optimizer == "adam" else None,
        }

    yield sample("rowwise_adagrad", 25, make.randint(-1, 12, (40,)))
    yield sample("adam", 50, make.randint(-1, 12, (9,)).int(), rows=5)
    yield sample("sgd", 520, make.randint(0, 12, (7,))) | {"rounding_seed": make.integers(5)[0]}
    yield sample("rowwise_adagrad", 8, make.randint(-1, 60, (450,)).clamp(max=5))
    for optimizer in ("rowwise_adagrad", "adam", "sgd"):
        given = sample(optimizer, 6, make.randint(-1, 12, (20,)))
        yield given | sample_cache(make, given["weight"], given["state"])
    yield sample("adam", 8, make.integers())

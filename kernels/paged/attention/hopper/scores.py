"""A consumer's scores of one step, masked where it lies on an edge."""

from typing import Any, NamedTuple

from opsreg._triton import gl, gluon
from opsreg.kernels.paged.attention.hopper.pages import keys_of_step
from opsreg.kernels.paged.attention.scores import scored
from opsreg.kernels.paged.attention.tiles import keys_seen


class View(NamedTuple):
    position: Any
    head: Any
    """These two are of each row."""
    low: Any
    high: Any
    """The keys that are loaded."""
    inner: Any
    outer: Any
    """Those that all rows see."""


@gluon.jit
def step_scores(dots, work, pages, scoring, view, first):
    LAYOUT: gl.constexpr = gl.SliceLayout(0, dots.type.layout)
    key = keys_of_step(pages, first, view.low, LAYOUT, work.WINDOWED)[None, :]
    scores = scored(dots, scoring, view.head, (view.position - first)[:, None] - key)
    if (first < view.inner) | (first + pages.STEP > view.outer):
        start, stop = keys_seen(view.position, view.position, view.high, work.window)
        own = key & 6  # The rest is the same in every lane, and so takes no registers.
        seen = key & -7 < gl.minimum(stop - first, pages.STEP)[:, None] - own
        if work.WINDOWED:
            seen &= key & -7 >= (start - first)[:, None] - own
        scores = gl.where(seen, scores, -float("inf"))
    return scores

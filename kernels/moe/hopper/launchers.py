"""Launches the Gluon kernels, or the Triton ones where those are the faster."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opsreg.kernels.hopper.products import ROWS
from opsreg.kernels.jagged.rows import Rows
from opsreg.kernels.launch import (
    ceil_div,
    describable,
    is_by_column,
    is_describable,
    multiprocessors,
    packed,
)
from opsreg.kernels.moe.gates import ACTIVATIONS
from opsreg.kernels.moe.hopper import outer, product
from opsreg.kernels.moe.hopper.tiles import COLUMNS, HALF, TILE, Form
from opsreg.kernels.moe.launchers import Products
from opsreg.kernels.moe.product import Factors, has_few_rows
from opsreg.kernels.moe.scales import scales_of
from opsreg.kernels.moe.tiling import schedule_tiles
from opsreg.launching import group, launch
from opsreg.launching.ahead import either

_NARROW = 192
"""Under this width, too much of a tile would be empty."""


@dataclass(frozen=True)
class HopperProducts(Products):
    def choose(self, by_copies: Any, in_place: Any, few: bool, *args: Any) -> Any:
        """TMA cannot gather rows."""
        return by_copies if self.always else either(few, in_place, by_copies, *args)

    def product(self, f: Factors, **options: Any) -> tuple[Tensor, Any]:
        portable, gluon = partial(super().product, f, **options), partial(_product, f, **options)
        if not _fits(f, bool(options.get("activation"))):
            return portable()
        if self.always:
            return gluon()
        if int(f.b.shape[2]) < _NARROW:
            return portable()
        return either(has_few_rows(f.a.shape[0], f.b), portable, gluon)()

    def outer(self, a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
        m, n = int(a.shape[1]), int(b.shape[1])
        pays = min(m, n) > 0 and (self.always or (m > ROWS.value and n >= _NARROW))
        return _outer(a, b, ends) if pays and m % 8 == n % 8 == 0 else super().outer(a, b, ends)


def _fits(f: Factors, is_gated: bool) -> bool:
    """FP8 is multiplied only along adjacent elements, and each half of a tile has one scale."""
    (depth, width), by_column = map(int, f.b.shape[1:]), is_by_column(f.b)
    is_fp8 = f.a_scales is not None
    unit = 8 if not is_gated else COLUMNS.value if is_fp8 else 16
    is_aligned = width % unit == 0 and depth * f.a.element_size() % 16 == 0
    return is_aligned and (by_column or not is_fp8) and is_describable(f.b.mT if by_column else f.b)


def _rows(x: Tensor) -> Rows:
    return Rows(x, x.stride(0), x.stride(0))


def _product(
    f: Factors, *, activation: str | None = None, keep: bool = False
) -> tuple[Tensor, Any]:
    a, b, by_column = describable(f.a), f.b, is_by_column(f.b)
    rows, k, n = a.shape[0], int(b.shape[1]), int(b.shape[2]) // (2 if activation else 1)
    out, schedule = a.new_empty(rows, n, dtype=f.dtype), schedule_tiles(f.ends, rows, TILE.value)
    before = out.new_empty(rows, 2 * n) if keep else None
    across, step = ceil_div(n, (HALF if activation else COLUMNS).value), 128 // a.element_size()
    launch(
        product.product_kernel, (multiprocessors(a.device) * torch.sym_min(rows, 1),),
        group(product.Work, schedule, b.shape[0], k, across),
        group(Form, n, step, False, by_column, ACTIVATIONS.index(activation), STAGES=4, EXITS=1),
        _rows(a), Rows(b, b.stride(2 if by_column else 1), b.stride(0)),
        scales_of(f.a_scales, f.b_scales),
        (_rows(out), *(() if before is None else (Rows(before, 2 * n, n),))),
        writes=["work.schedule", "outputs"],
    )
    return out, before


def _outer(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """Its tiles have few steps, so it pays to store a whole one while the next is made."""
    a, b, m, n = describable(a), describable(b), int(a.shape[1]), int(b.shape[1])
    down, across = ceil_div(m, TILE.value), ceil_div(n, COLUMNS.value)
    out, items = a.new_empty(ends.shape[0], m, n), ends.shape[0] * down * across
    counter = ends.new_zeros(1, dtype=torch.int32)
    launch(
        outer.outer_kernel, (torch.sym_min(items, multiprocessors(a.device)),),
        group(outer.Work, packed(ends), counter, items, a.shape[0], m, down, across),
        group(Form, n, 32, True, False, 0, STAGES=6, EXITS=2), _rows(a), _rows(b),
        scales_of(None, None), (Rows(out, n, n),), writes=["work.counter", "outputs"],
    )
    return out

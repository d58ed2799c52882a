"""Tile sizes. They depend on the card, the dtype and the widths, never on the batch."""

from typing import NamedTuple

from opsreg.targets import Target

WIDEST = 256
MOST_BUCKETS = 1024


class Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


class Choice(NamedTuple):
    forward: Tiles
    grad_q: Tiles
    grad_kv: Tiles


_NARROW = Choice(Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 2), Tiles(32, 64, 4, 3))
_WIDE = Choice(Tiles(64, 32, 4, 2), Tiles(64, 32, 4, 2), Tiles(32, 64, 8, 2))
_SMALL = Choice(Tiles(32, 32, 4, 2), Tiles(32, 32, 4, 2), Tiles(32, 32, 4, 2))
_SMALLEST = Choice(Tiles(16, 16, 4, 1), Tiles(16, 16, 4, 1), Tiles(16, 16, 4, 1))


def choose(target: Target, element_size: int, width: int, biased: bool) -> Choice:
    """`width` is the greater of the two head widths."""
    if element_size == 4:
        return _SMALL if width <= 64 else _SMALLEST
    if biased or target.shared_memory < 160 * 1024:
        return _SMALL if width <= 128 else _SMALLEST
    return _NARROW if width <= 128 else _WIDE

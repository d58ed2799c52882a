"""Segmented polynomials as data: their text, their derivatives, and how a call indexes them."""

from opsreg.polynomials.indexing import OWN, SHARED, Indexing, Row
from opsreg.polynomials.paths import Factor, Path, Polynomial

__all__ = ["OWN", "SHARED", "Factor", "Indexing", "Path", "Polynomial", "Row"]

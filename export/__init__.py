"""Packages: one `.pt2` file that stock PyTorch runs, with no opsreg, Triton or compiler."""

from opsreg.export.build import package
from opsreg.export.loader import Package, load

__all__ = ["Package", "load", "package"]

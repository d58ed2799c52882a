"""Packages: one `.pt2` file that stock PyTorch runs, with no opsreg, Triton or compiler."""

from opsreg.export.building.packaging import package
from opsreg.export.building.publishing import DeltaWriter
from opsreg.export.runtime.loader import Package, load

__all__ = ["DeltaWriter", "Package", "load", "package"]

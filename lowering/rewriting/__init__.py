"""Finds an op's formula written as plain PyTorch, and puts the op in its place.

A loose match against the op's patterns only proposes arguments. The formula is then traced on
those arguments, and must give the very terms that the graph gives.
"""

from opsreg.lowering.rewriting.graph import Rewrite, find, rewrite

__all__ = ["Rewrite", "find", "rewrite"]

"""Ops on the pair representations of AlphaFold-style models."""

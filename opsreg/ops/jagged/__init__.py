"""Ops on jagged tensors."""

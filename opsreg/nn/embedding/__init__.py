"""Embedding tables for unbounded ids."""

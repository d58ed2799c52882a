"""Caches held in pages."""

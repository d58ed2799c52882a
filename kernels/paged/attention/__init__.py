"""Softmax attention over a paged cache, for inference."""

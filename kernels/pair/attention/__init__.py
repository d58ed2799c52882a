"""Softmax attention whose rows share one bias: triangle attention, and attention with pair bias."""

"""Losses and searches over a catalogue of items."""

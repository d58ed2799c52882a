"""Modules for the pair representations of AlphaFold-style models. Their keys are Boltz's."""

"""Traces a model, infers what its inputs must obey, compiles it and verifies the result."""

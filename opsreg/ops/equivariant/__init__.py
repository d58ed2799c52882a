"""The op behind equivariant tensor products."""

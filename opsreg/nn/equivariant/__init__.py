"""Equivariant layers. Their irreps and polynomials come from the `cuequivariance` package."""

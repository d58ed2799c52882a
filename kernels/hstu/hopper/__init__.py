"""A layer's two products on Hopper, in Gluon. Each makes its left factor in registers."""

"""Paged attention's Gluon kernels, for sm90."""

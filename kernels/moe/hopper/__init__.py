"""The grouped products' Gluon kernels, for sm90."""

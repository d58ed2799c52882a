"""The triangle multiplication's Gluon stages, for sm90."""

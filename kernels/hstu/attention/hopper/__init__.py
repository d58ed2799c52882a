"""Attention on Hopper, in Gluon: three sums on one persistent, warp-specialised `pipeline`."""

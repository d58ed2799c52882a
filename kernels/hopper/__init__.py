"""The parts of a persistent, warp-specialised Gluon kernel for Hopper.

One warp, the *producer*, takes tiles of work and loads their operands by TMA. Warpgroups, the
*consumers*, multiply them.
"""

"""Routes whose code was not written for opsreg.

Such code brings its own backward (`tape`), may overwrite what it is given (`shield`), and may not
be traceable (`obstacles`), in which case compiled code calls it as it is (`opaque`).
"""

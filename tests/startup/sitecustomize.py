"""For the tests' own processes. Collecting would take a third of a short one's time."""

import atexit
import gc
import os

if "TORCHELASTIC_RUN_ID" not in os.environ:  # A rank may abort if gloo's threads outlive Python.
    gc.set_threshold(50_000, 20, 100)
    atexit.register(gc.freeze)

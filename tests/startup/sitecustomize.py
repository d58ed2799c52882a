"""For the tests' own processes. Collecting would take a third of a short one's time."""

import atexit
import gc

gc.set_threshold(50_000, 20, 100)
atexit.register(gc.freeze)

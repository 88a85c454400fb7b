"""For each process that a test starts: collecting garbage is a quarter of a short one's time."""

import atexit
import gc

gc.set_threshold(50_000, 20, 20)
atexit.register(gc.freeze)

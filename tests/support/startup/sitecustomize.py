"""For each process that a test starts: collecting garbage is a quarter of a short one's time."""

import atexit
import gc
import os

gc.set_threshold(50_000, 20, 20)
atexit.register(gc.freeze)
os.fsync = lambda _: None  # It only waits for the disk, and no test cuts the power.

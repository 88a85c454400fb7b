"""Keeping freed memory for the next batch."""

import ctypes
from contextlib import suppress

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # glibc's names for mallopt


def keep_freed_memory(*, all_of_it: bool) -> None:
    """By default each large tensor goes back to the system, and is faulted in anew, page by page.

    On a CPU that can take as long as the convolutions. `all_of_it` is for a process of our own.
    """
    with suppress(OSError, AttributeError):  # Not glibc.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_TRIM_THRESHOLD, -1 if all_of_it else 2**28)
        mallopt(*(_MMAP_MAX, 0) if all_of_it else (_MMAP_THRESHOLD, 2**25))

"""Tuning glibc's malloc, so that the memory of one batch is reused for the next."""

import ctypes
from contextlib import suppress

# The parameters of mallopt, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4


def keep_freed_memory(*, unlimited: bool) -> None:
    """Stop malloc from returning the memory of each large tensor to the operating system.

    Getting it back costs a page fault per page, which on a CPU can take as long as the
    convolutions. With `unlimited`, no memory is ever returned, so use that only in a process that
    pixkiln itself started.
    """
    with suppress(OSError, AttributeError):  # The C library is not glibc.
        mallopt = ctypes.CDLL(None).mallopt
        if unlimited:
            mallopt(_M_TRIM_THRESHOLD, -1)
            mallopt(_M_MMAP_MAX, 0)
        else:
            mallopt(_M_TRIM_THRESHOLD, 2**28)
            mallopt(_M_MMAP_THRESHOLD, 2**25)

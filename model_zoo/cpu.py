"""Getting the most out of a CPU: reusing a batch's memory, and training in bfloat16."""

import ctypes
import platform
import re
from contextlib import suppress
from pathlib import Path

from .networks.backbones import BACKBONES

# The parameters of mallopt, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4

_VALIDATED_NETWORKS = [name for name, backbone in BACKBONES.items() if backbone.cpu_bfloat16]
_CPU_INFO = Path("/proc/cpuinfo")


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


def cpu_name() -> str:
    info = _CPU_INFO.read_text() if _CPU_INFO.exists() else ""
    model = re.search(r"^model name\s*: (.+)", info, re.MULTILINE)
    return model[1] if model else platform.machine()


def cpu_prefers_bfloat16(network: str) -> bool:
    """Whether `precision = "auto"` trains in bfloat16 on this CPU. Prediction stays in float32.

    Without the instructions, bfloat16 is emulated, and slower than float32.
    """
    if network not in _VALIDATED_NETWORKS or not _CPU_INFO.exists():
        return False
    return "avx512_bf16" in _CPU_INFO.read_text()

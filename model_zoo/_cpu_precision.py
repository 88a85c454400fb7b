"""Whether `precision = "auto"` trains in bfloat16 on this CPU. Prediction stays in float32."""

from pathlib import Path

from ._recipes import DINOV2_WIDTHS

_VALIDATED_NETWORKS = tuple(DINOV2_WIDTHS)
"""docs/performance.md compares their validation accuracy in the two types."""
_CPU_INFO = Path("/proc/cpuinfo")


def cpu_prefers_bfloat16(network: str) -> bool:
    """Without the instructions, bfloat16 is emulated, and slower than float32."""
    if network not in _VALIDATED_NETWORKS or not _CPU_INFO.exists():
        return False
    return "avx512_bf16" in _CPU_INFO.read_text()

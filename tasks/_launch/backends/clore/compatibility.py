"""Which GPUs a container image can run. Clore lists only a GPU's name, so the name decides."""

import re
from enum import IntEnum

from pixkiln.tasks._config.targets.clore import CloreTarget


class Architecture(IntEnum):
    """NVIDIA's generations, oldest first."""

    KEPLER = 1
    MAXWELL = 2
    PASCAL = 3
    VOLTA = 4
    TURING = 5
    AMPERE = 6
    ADA = 7
    HOPPER = 8
    BLACKWELL = 9


# These match the output of `normalise`. The first match counts: "RTX A2000" is not a T2000.
_NAME_PATTERNS = {
    Architecture.BLACKWELL: r"blackwell|50[5-9]0|rtx pro \d+|g?b [1-3]00",
    Architecture.HOPPER: r"g?h (20|[128]00)",
    Architecture.ADA: r"ada|40[5-9]0|l (2|4|20|40)",
    Architecture.AMPERE: r"30[5-9]0|a \d+|(70|90|170) hx",
    Architecture.TURING: r"20[678]0|16[356]0|t \d+|titan rtx|quadro rtx|[345]0 hx",
    Architecture.VOLTA: r"g?v 100|titan v|cmp 100",
    Architecture.PASCAL: r"10[3-8]0|g?p \d+|titan xp",
    Architecture.MAXWELL: r"9[5-8]0|750|m \d+|titan x",
    Architecture.KEPLER: r"[67][1-9]0|k \d+",
}
_ASSUMED_CUDA = 12.8
"""For an image whose tag names no CUDA version. It is the default image's."""


def normalise(name: str) -> str:
    """Lower-case words and numbers with single spaces: "RTX4090" becomes "rtx 4090"."""
    return " ".join(re.findall(r"[a-z]+|\d+", name.lower()))


def architecture_of(gpu_name: str) -> Architecture | None:
    """None for a GPU that is not NVIDIA's, or is newer than this table."""
    name = normalise(gpu_name)
    if re.search(r"\b(amd|radeon|rx|intel|arc)\b", name):
        return None
    for architecture, pattern in _NAME_PATTERNS.items():
        if re.search(rf"\b({pattern})\b", name):
            return architecture
    return None


def required_driver_cuda(target: CloreTarget) -> float:
    """NVIDIA's container runtime refuses an image whose CUDA is newer than the driver's."""
    return _image_cuda(target) if target.min_cuda is None else target.min_cuda


def can_run(target: CloreTarget, architecture: Architecture) -> bool:
    """Whether PyTorch's build for the image's CUDA version has kernels for this architecture."""
    cuda = _image_cuda(target)
    if cuda >= 12.8:
        return architecture >= Architecture.TURING
    newest = Architecture.HOPPER if cuda >= 11.8 else Architecture.ADA
    return Architecture.MAXWELL <= architecture <= newest


def _image_cuda(target: CloreTarget) -> float:
    """Tags spell the version as cuda12.8, cuda:12.8.1 or cu128."""
    version = re.search(r"\bcu(?:da)?[:-]?(1\d)\.?(\d)", target.image)
    if version:
        return float(f"{version[1]}.{version[2]}")
    return target.min_cuda or _ASSUMED_CUDA

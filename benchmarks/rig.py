"""What the benchmarks share: a throw-away site, the real data, and the machine's description."""

import io
import platform
import sys
import tarfile
import tempfile
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

from pixkiln.tasks._system.cores import cores
from tests.support.images import REAL_DATA
from tests.support.site import Site

CIFAR = REAL_DATA / "cifar10-jpeg.tar.gz"
ANTS_BEES = REAL_DATA / "ants-bees.tar.gz"


@contextmanager
def scratch_site(settings=""):
    if not REAL_DATA.is_dir():
        sys.exit(f"{REAL_DATA} is missing. Set PIXKILN_TEST_DATA: see docs/contributing.md.")
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    cpu = next((x.partition(": ")[2] for x in lines if "model name" in x), platform.processor())
    print(f"{cores()} cores of {cpu}, torch {version('torch')}", flush=True)
    with tempfile.TemporaryDirectory() as folder, Site(folder, settings, poll_seconds=1) as site:
        yield site


def files_of(archive):
    """Each file's path and content."""
    with tarfile.open(archive) as members:
        return {m.name: members.extractfile(m).read() for m in members if m.isfile()}


def opened(content):
    from PIL import Image

    return Image.open(io.BytesIO(content)).convert("RGB")


def conclude(*checks):
    """Print each pair of a figure and whether it meets its target; fail if one does not."""
    for text, met in checks:
        print(f"{'met   ' if met else 'MISSED'} {text}", flush=True)
    if not all(met for _, met in checks):
        sys.exit(1)

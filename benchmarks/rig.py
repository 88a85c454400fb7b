"""What the benchmarks share: a temporary site, the real data, and the check of their targets."""

import sys
import tarfile
import tempfile
from contextlib import contextmanager
from importlib.metadata import version

from pixkiln.model_zoo.cpu import cpu_name
from pixkiln.tasks.runtime.machine import cores
from tests.support.images import REAL_DATA
from tests.support.site import Site

CIFAR = REAL_DATA / "cifar10-jpeg.tar.gz"
ANTS_BEES = REAL_DATA / "ants-bees.tar.gz"


@contextmanager
def scratch_site(settings=""):
    """Print a description of this machine, and yield a `Site` in a temporary folder."""
    if not REAL_DATA.is_dir():
        sys.exit(f"{REAL_DATA} is missing. Set PIXKILN_TEST_DATA: see docs/contributing.md.")
    print(f"{cores()} cores of {cpu_name()}, torch {version('torch')}", flush=True)
    with tempfile.TemporaryDirectory() as folder, Site(folder, settings, poll_seconds=1) as site:
        yield site


def read_archive_files(archive):
    """The contents of each file in a tar archive, by path."""
    with tarfile.open(archive) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar if member.isfile()}


def check_targets(*checks):
    """Print each check, and exit with status 1 if one was missed.

    A check is a pair: the text of a figure, and whether the figure meets its target.
    """
    for text, is_met in checks:
        status = "met" if is_met else "MISSED"
        print(f"{status:<6} {text}", flush=True)
    if not all(is_met for _, is_met in checks):
        sys.exit(1)

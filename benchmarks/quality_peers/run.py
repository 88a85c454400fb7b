"""Starts a peer in its own environment, and counts its CPU time."""

import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.quality_peers import PREDICTIONS

REPOSITORY = Path(__file__).parents[2]
SCRIPTS = {"autogluon": "automm", "timm": "timm_loop", "anomalib": "patchcore"}
SETTINGS = {
    "CUDA_VISIBLE_DEVICES": "",
    # Reuse freed memory, as pixkiln does. Otherwise page faults take a part of the peer's time.
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "MALLOC_MMAP_MAX_": "0",
}


def thread_limits(threads):
    names = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"
    return dict.fromkeys(names, str(threads))


def timed(function, *arguments, **options):
    """What a function returns, and the time that the processes which it waits for take."""

    def cpu_seconds():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    start, start_cpu = time.monotonic(), cpu_seconds()
    result = function(*arguments, **options)
    return result, {"seconds": time.monotonic() - start, "cpu_seconds": cpu_seconds() - start_cpu}


def run_peer(peer, train, test, *flags, threads=1):
    """The peer's time and method, and its row for each path in `test`.

    A training image's class is the name of its folder. The peer gets the test images shuffled and
    under numbers, so that it cannot know their labels.
    """
    python = REPOSITORY / ".tools" / peer / "bin/python"
    if not python.exists():
        sys.exit(f"{peer} is not installed. Run: make .tools/{peer}/.installed")
    test = random.Random(0).sample(sorted(test), len(test))
    links = {f"train/{path.parent.name}/{path.name}": path for path in train}
    links |= {f"test/{number:09}{path.suffix}": path for number, path in enumerate(test)}
    with tempfile.TemporaryDirectory() as folder:
        for name, path in links.items():
            link = Path(folder, name)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path.absolute())
        _, figures = timed(
            subprocess.run,
            [python, "-m", f"{__package__}.{SCRIPTS[peer]}", folder, *map(str, flags)],
            cwd=REPOSITORY,
            env=os.environ | thread_limits(threads) | SETTINGS,
            stdout=sys.stderr,
            check=True,
        )
        output = json.loads(Path(folder, PREDICTIONS).read_text())
    rows = [{"path": str(path), **row} for path, row in zip(test, output["rows"], strict=True)]
    return figures | {"method": output["method"]}, rows

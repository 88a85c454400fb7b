"""Adding 100 labels to a store that has 100,000, against adding them to an empty one.

Run `python -m benchmarks.label_store`. The store is filled in 200 batches, with tiny images.
"""

import hashlib
import io
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from pixkiln.tasks.labels.store import Batch, Label, LabelStore, now
from pixkiln.tasks.registry.label_run import label_cache

BATCHES = 200
LABELS_PER_BATCH = 500


def png(seed, side):
    content = io.BytesIO()
    pixels = np.random.default_rng(seed).integers(0, 256, (side, side, 3), np.uint8)
    Image.fromarray(pixels).save(content, "PNG")
    return content.getvalue()


def fill(name):
    store = LabelStore(name)
    image = png(0, 8)
    for number in range(1, BATCHES + 1):
        contents = (image + f"{number} {index}".encode() for index in range(LABELS_PER_BATCH))
        images = [(hashlib.sha256(each).hexdigest(), "a.png", each) for each in contents]
        batch = f"{number}-b0"
        labels = [
            Label(key, ("a",), f"/inbox/{key[:20]}.png", copy, "inspector", time=now(), batch=batch)
            for key, copy in store.add_copies(images).items()
        ]
        store.append(Batch(id=batch, kind="labels", by="inspector", time=now(), labels=labels))


def seconds_to_add(name, folder, first_seed):
    """The whole command, with the start of Python."""
    (folder / "a").mkdir(parents=True)
    for seed in range(first_seed, first_seed + 100):
        (folder / f"a/{seed}.png").write_bytes(png(seed, 224))
    pixkiln = Path(sys.executable).with_name("pixkiln")
    start = time.perf_counter()
    command = [pixkiln, "labels", "add", name, folder, "--by", "inspector"]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "100 added" in output, output
    return time.perf_counter() - start


def main():
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PIXKILN_HOME"] = f"{scratch}/home"
        for variable in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "PREFECT_API_URL"):
            os.environ.pop(variable, None)
        fill("full")
        shutil.rmtree(label_cache(), ignore_errors=True)
        cases = {
            "empty": "empty",
            "100,000 labels, nothing cached": "full",
            "100,000 labels": "full",
        }
        times = {
            title: seconds_to_add(name, Path(scratch, str(index)), 100 * index)
            for index, (title, name) in enumerate(cases.items())
        }
    for title, seconds in times.items():
        print(f"{title}: {seconds:.1f} s, {seconds / times['empty']:.2f} times")


if __name__ == "__main__":
    main()

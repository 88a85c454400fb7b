"""How reading scales with the rows of a table, and with the size of a parquet dataset.

Each figure comes from a new process with an empty cache. Time is CPU time without the imports, and
memory is the peak resident size. The table names its images by bare ids, which is the slowest case,
and they are found but not decoded. The parquet images are also decoded and cached.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow
from pyarrow import parquet

from benchmarks.rig import check_targets
from pixkiln.tasks.config.settings import Settings
from pixkiln.tasks.config.specs import DatasetSpec
from pixkiln.tasks.data.formats.fetch import fetch_source
from pixkiln.tasks.data.reading import read_dataset
from tests.support.data import look

ROWS = (250_000, 1_000_000)
PARQUET_IMAGES = (2_000, 8_000)
IMAGE_SIDE = 296  # A raw image of this side has 257 KB, so 8,000 are 2 GB.
ROWS_PER_GROUP = 100  # As Hugging Face writes images.
FILES_PER_FOLDER = 1000


def write_table(folder, rows):
    for start in range(0, rows, FILES_PER_FOLDER):
        images = folder / f"train_images/{start}"
        images.mkdir(parents=True, exist_ok=True)
        if not any(images.iterdir()):
            (first := images / f"img{start}.jpg").touch()
            for number in range(start + 1, start + FILES_PER_FOLDER):
                os.link(first, f"{images}/img{number}.jpg")
    lines = (f"img{number},class{number % 100}\n" for number in range(rows))
    (folder / "train.csv").write_text("image_id,label\n" + "".join(lines))
    return folder / "train.csv"


def write_parquet(path, images):
    rng = np.random.default_rng(0)
    header = f"P6 {IMAGE_SIDE} {IMAGE_SIDE} 255\n".encode()

    def row_group():
        contents = [header + rng.bytes(3 * IMAGE_SIDE**2) for _ in range(ROWS_PER_GROUP)]
        column = [{"bytes": content, "path": "a.ppm"} for content in contents]
        return pyarrow.table({"image": column, "label": rng.integers(0, 10, ROWS_PER_GROUP)})

    with parquet.ParquetWriter(path, row_group().schema) as writer:
        for _ in range(images // ROWS_PER_GROUP):
            writer.write_table(row_group())
    return path


def read_in_this_process(dataset):
    started_at = time.process_time()
    if dataset.endswith(".parquet"):
        entries = look(dataset, size=32).entries
    else:
        source = fetch_source(dataset, Settings())
        entries = read_dataset(source, DatasetSpec(), Settings().limits)[0].entries
    found = sum(entry.status == "used" and bool(entry.file.stamp) for entry in entries)
    # getrusage would give the parent's peak, if that is higher.
    peak_mb = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    print(json.dumps([found, time.process_time() - started_at, peak_mb]))


def measure(dataset, images):
    """CPU seconds, and peak memory in MB."""
    with tempfile.TemporaryDirectory() as home:
        command = [sys.executable, "-m", "benchmarks.label_formats", str(dataset)]
        output = subprocess.check_output(command, env=os.environ | {"PIXKILN_HOME": home})
    found, seconds, peak_mb = json.loads(output)
    assert found == images
    return seconds, peak_mb


def growth(title, sizes, results, max_memory_ratio):
    (small_seconds, small_mb), (large_seconds, large_mb) = results
    max_time_ratio = 1.25 * sizes[1] / sizes[0]
    span = f"{title}, {sizes[0]:,} to {sizes[1]:,}"
    time_ratio = large_seconds / small_seconds
    memory_ratio = large_mb / small_mb
    seconds = f"{small_seconds:.1f} s to {large_seconds:.1f} s, {time_ratio:.1f}x"
    memory = f"{small_mb:.0f} MB to {large_mb:.0f} MB, {memory_ratio:.1f}x"
    return [
        (f"{span}: {seconds} ({max_time_ratio:g}x)", time_ratio <= max_time_ratio),
        (f"{span}: {memory} ({max_memory_ratio:g}x)", memory_ratio <= max_memory_ratio),
    ]


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        tables = [measure(write_table(folder, rows), rows) for rows in ROWS]
        shard = folder / "train.parquet"
        shards = [measure(write_parquet(shard, images), images) for images in PARQUET_IMAGES]
    check_targets(
        *growth("table rows", ROWS, tables, max_memory_ratio=4),
        *growth("parquet images", PARQUET_IMAGES, shards, max_memory_ratio=1.25),
    )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        read_in_this_process(sys.argv[1])
    else:
        main()

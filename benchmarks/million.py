"""How `pixkiln predict` scales from 100,000 small images to a million, and what a rerun costs.

Each figure is for the whole command, with the stack already up. Memory is the peak resident size
of the command and its helper processes together.

With `--append`, it measures instead what 1,000 new images cost in an output of a million rows.
"""

import hashlib
import json
import os
import random
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.rig import CIFAR, check_targets, read_archive_files, scratch_site
from pixkiln.tasks.prediction.output import Output
from pixkiln.tasks.prediction.parts import write_part
from pixkiln.tasks.prediction.rows import Row
from tests.support.images import write
from tests.support.models import make_model
from tests.support.predictions import counts

IMAGES_PER_FOLDER = 1000


def add_images(root, originals, folder_numbers):
    """Fill each numbered folder with copies of the originals, which repeat when they run out."""
    for folder_number in folder_numbers:
        start = folder_number * IMAGES_PER_FOLDER % len(originals)
        contents = originals[start : start + IMAGES_PER_FOLDER]
        files = {f"{number:03}.jpg": content for number, content in enumerate(contents)}
        write(root / f"{folder_number:03}", files)
    os.sync()


def resident_bytes(pid):
    process = psutil.Process(pid)
    return sum(member.memory_info().rss for member in [process, *process.children()])


def measure(site, output, *flags, scored, reused):
    """Run the command and check its counts. Returns its seconds, and its peak memory in MB."""
    started_at = time.perf_counter()
    flags += ("--model", "./model", "--output", output, "--json")
    command = site.spawn("pixkiln", "predict", "images", *flags)
    peak_bytes = 0
    while command.poll() is None:
        with suppress(psutil.Error):
            peak_bytes = max(peak_bytes, resident_bytes(command.pid))
        time.sleep(0.1)
    seconds = time.perf_counter() - started_at

    stdout, stderr = command.communicate()
    assert command.returncode == 0, stdout + stderr
    assert counts(json.loads(stdout)) == (scored, reused, 0, 0), stdout + stderr
    return seconds, peak_bytes / 2**20


def prepare(site):
    """Make the model and start the stack. Returns the images to copy."""
    make_model(site.folder / "model", tuple("0123456789"), "sprint_net", 32, views="mirror")
    site.up()
    return list(read_archive_files(CIFAR).values())


def leave_parts(output, count):
    """Made-up rows, as a killed run leaves them. Scoring a million images would take minutes."""
    chance = random.Random(0)

    def row(number):
        shares = sorted((round(chance.random(), 6) for _ in range(3)), reverse=True)
        top_k = ", ".join(f'{{"label": "7", "confidence": {share}}}' for share in shares)
        cells = f"/data/inbox/{number:07}.jpg", "7", shares[0], f"[{top_k}]", "1", "ok", None
        digest = hashlib.sha256(b"%d" % number).hexdigest()
        origin = f"900:{digest[:16]}.{digest[16:32]}", "model", "run"
        scored_at = "2026-03-01T01:00:07.412+00:00"
        return Row(*cells, *origin, "accept", '["7"]', shares[0], None, digest, scored_at)

    for start in range(0, count, 4000):
        rows = list(map(row, range(start, start + 4000)))
        write_part(output, "family", f"{start:07}", "attempt", rows)


def appending():
    checks = []
    with scratch_site() as site:
        originals = prepare(site)
        inbox = site.folder / "images"
        inbox.mkdir()
        folder = Output(f"{site.folder}/all/")
        leave_parts(folder, 1_000_000)
        measure(site, "all/", "--append", scored=0, reused=0)
        for name in ("all.csv", "all.parquet"):
            shutil.copytree(folder.history, Path(site.folder, f"{name}.pixkiln/history"))
            measure(site, name, "--append", scored=0, reused=0)

        add_images(inbox, originals, [0])
        measure(site, "first.csv", scored=1000, reused=0)  # This converts the model.
        new_seconds, new_mb = measure(site, "new/", "--append", scored=1000, reused=0)
        for name, most in (("all/", 1.25), ("all.csv", 1.25), ("all.parquet", 2)):
            seconds, mb = measure(site, name, "--append", scored=1000, reused=0)
            times = f"{name}: {seconds:.1f} s, and {new_seconds:.1f} s in a new output ({most}x)"
            memory = f"{name}: {mb:.0f} MB, and {new_mb:.0f} MB in a new output ({most}x)"
            checks += [(times, seconds <= most * new_seconds), (memory, mb <= most * new_mb)]
    check_targets(*checks)


def main():
    with scratch_site() as site:
        originals = prepare(site)
        # The first prediction converts the model, which would inflate the small run's cost.
        add_images(site.folder / "images", originals, range(10))
        measure(site, "first.csv", scored=10_000, reused=0)
        add_images(site.folder / "images", originals, range(10, 100))
        small_seconds, small_mb = measure(site, "few.csv", scored=100_000, reused=0)
        add_images(site.folder / "images", originals, range(100, 1000))
        large_seconds, large_mb = measure(site, "all.csv", scored=1_000_000, reused=0)
        rerun_seconds, _ = measure(site, "all.csv", scored=0, reused=1_000_000)

    time_growth = f"{small_seconds:.0f} s to {large_seconds:.0f} s (11x)"
    memory_growth = f"{small_mb:.0f} MB to {large_mb:.0f} MB (1.5x)"
    rerun_cost = f"nothing new: {rerun_seconds:.1f} s, {rerun_seconds / large_seconds:.1%} (5%)"
    check_targets(
        (time_growth, large_seconds <= 11 * small_seconds),
        (memory_growth, large_mb <= 1.5 * small_mb),
        (rerun_cost, rerun_seconds <= large_seconds / 20),
    )


if __name__ == "__main__":
    appending() if "--append" in sys.argv else main()

"""A million small images against 100,000, as whole commands with the stack up, and a rerun.

Memory is the peak resident size of the command and its helpers together.
"""

import json
import os
import time
from contextlib import suppress

import psutil

from benchmarks.rig import CIFAR, conclude, files_of, scratch_site
from tests.support.images import write
from tests.support.models import make_model
from tests.support.predictions import counts


def add(folder, originals, thousands):
    for thousand in thousands:
        first = thousand * 1000 % len(originals)
        files = {f"{n:03}.jpg": content for n, content in enumerate(originals[first:][:1000])}
        write(folder / f"{thousand:03}", files)
    os.sync()


def measure(site, output, expected):
    began, peak = time.perf_counter(), 0
    flags = "--model", "./model", "--output", output, "--json"
    command = site.spawn("pixkiln", "predict", "images", *flags)
    while command.poll() is None:
        with suppress(psutil.Error):
            family = [process := psutil.Process(command.pid), *process.children()]
            peak = max(peak, sum(member.memory_info().rss for member in family))
        time.sleep(0.1)
    seconds, (out, err) = time.perf_counter() - began, command.communicate()
    assert command.returncode == 0 and counts(json.loads(out)) == expected, out + err
    return seconds, peak / 2**20


if __name__ == "__main__":
    with scratch_site() as site:
        originals = list(files_of(CIFAR).values())
        make_model(site.folder / "model", tuple("0123456789"), "sprint_net", 32, views="mirror")
        site.up()
        add(site.folder / "images", originals, range(100))
        few_seconds, few_mb = measure(site, "few.csv", (100_000, 0, 0, 0))
        add(site.folder / "images", originals, range(100, 1000))
        seconds, mb = measure(site, "all.csv", (1_000_000, 0, 0, 0))
        again, _ = measure(site, "all.csv", (0, 1_000_000, 0, 0))
    conclude(
        (f"{few_seconds:.0f} s to {seconds:.0f} s (11x)", seconds <= 11 * few_seconds),
        (f"{few_mb:.0f} MB to {mb:.0f} MB (1.5x)", mb <= 1.5 * few_mb),
        (f"nothing new: {again:.1f} s, {again / seconds:.1%} (5%)", again <= seconds / 20),
    )

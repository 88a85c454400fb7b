"""How the time and memory to prepare a dataset grow with its size, for photos and thumbnails.

It also checks that a dataset larger than a memory limit trains within that limit.

Each preparation runs in a process of its own and is timed inside it, without the imports. Its
memory is the peak of the process's anonymous pages, so memory-mapped files do not count.
"""

import json
import os
import shutil
import sys
import threading
import time
from pathlib import Path

from pixkiln.model_zoo.card import Preprocessing
from pixkiln.tasks.config.parameters import TrainParameters
from pixkiln.tasks.config.settings import Settings
from pixkiln.tasks.data.formats.fetch import fetch_source
from pixkiln.tasks.data.prepared import build_dataset
from pixkiln.tasks.data.scan import scan_dataset

MEMORY_LIMIT = 2 * 2**30


def anonymous_memory_kib():
    status = Path("/proc/self/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0])


def prepare(folder):
    """Runs in the measured process. Prints the seconds and the peak memory in MiB."""
    params = TrainParameters()
    settings = Settings()
    peak_kib = 0

    def track_peak_memory():
        nonlocal peak_kib
        while True:
            peak_kib = max(peak_kib, anonymous_memory_kib())
            time.sleep(0.02)

    def preprocessing_for(side, images):
        return Preprocessing(size=min(side, 224))

    threading.Thread(target=track_peak_memory, daemon=True).start()
    start = time.perf_counter()
    source = fetch_source(folder, settings)
    build_dataset(scan_dataset(source, params.dataset_spec(), preprocessing_for, settings.limits))
    print(json.dumps([time.perf_counter() - start, peak_kib / 1024]))


def growth(site, title, originals, count):
    """Prepare `count` images, then ten times as many, then 1% more with a warm cache."""
    from tests.support.images import write  # See main().

    folder = site.folder / title

    def add(numbers):
        for number in numbers:
            name, content = originals[number % len(originals)]
            label = name.split("/")[-2]
            # Bytes after a JPEG's end make it a new file with the same cost to decode.
            write(folder, {f"{label}/{number}.jpg": content + str(number).encode()})
        os.sync()

    def measure(cold):
        if cold:
            shutil.rmtree(site.home / "cache", ignore_errors=True)
        return json.loads(site.call("python", Path(__file__).resolve(), folder).stdout)

    add(range(count))
    small_seconds, small_mb = measure(cold=True)
    add(range(count, 10 * count))
    seconds, mb = measure(cold=True)
    add(range(10 * count, 10 * count + count // 10))
    warm_seconds, _ = measure(cold=False)
    shutil.rmtree(folder)

    title = f"{title}, {count:,} to {10 * count:,}"
    warm_share = warm_seconds / seconds
    return (
        (f"{title}: {small_seconds:.2f} s to {seconds:.2f} s (12x)", seconds <= 12 * small_seconds),
        (f"{title}: {small_mb:.0f} MB to {mb:.0f} MB (1.5x)", mb < 1.5 * small_mb),
        (f"{title}: 1% more in {warm_seconds:.2f} s, {warm_share:.1%} (10%)", warm_share <= 0.1),
    )


def within_memory_limit(site, dataset):
    """The limit applies to each of the flow, torchrun and the rank. Reserved pages count too."""
    script = (
        "import resource, sys; from pixkiln.deployments.cli.app import main; "
        f"resource.setrlimit(resource.RLIMIT_DATA, ({MEMORY_LIMIT},) * 2); sys.exit(main())"
    )
    flags = "--recipe", "sprint", "--image-size", 144, "--epochs", 0.05, "--batch-size", 32
    result = site.call("python", "-c", script, "train", "--dataset", dataset, *flags, "--json")
    accuracy = json.loads(result.stdout)["accuracy"]
    size = sum(pack.stat().st_size for pack in site.home.glob("cache/pixels/144px*/*/pixels"))
    text = f"{size / 2**30:.1f} GiB of pixels train to {accuracy:.0%} under a limit of 2 GiB"
    return text, size > MEMORY_LIMIT and accuracy > 0.15


def main():
    # The measured process runs this file as a script, and cannot import `benchmarks` or `tests`.
    from benchmarks.rig import ANTS_BEES, CIFAR, check_targets, read_archive_files, scratch_site

    with scratch_site() as site:
        photos = [
            item for item in read_archive_files(ANTS_BEES).items() if item[0].endswith(".jpg")
        ]
        checks = growth(site, "photos", photos, 2000)
        checks += growth(site, "thumbnails", list(read_archive_files(CIFAR).items()), 6000)
        check_targets(*checks, within_memory_limit(site, CIFAR))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        prepare(sys.argv[1])
    else:
        main()

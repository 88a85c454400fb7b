"""How preparing a data set grows with it, on photos and on thumbnails, and a memory limit.

Each preparation runs in a process of its own and is timed inside it, without the imports.
Private memory is the peak of the process's anonymous pages; mapped files do not count.
"""

import json
import os
import shutil
import sys
import threading
import time
from pathlib import Path

MEMORY_LIMIT = 2 * 2**30


def prepare(folder):
    from pixkiln.model_zoo._card import Preprocessing
    from pixkiln.tasks._config.parameters import TrainParameters
    from pixkiln.tasks._config.settings import Settings
    from pixkiln.tasks._datasets.prepared import build_dataset
    from pixkiln.tasks._datasets.scan import scan_dataset
    from pixkiln.tasks._datasets.sources.fetch import fetch_source

    peak, given, settings = [0], TrainParameters(), Settings()

    def sample():
        while True:
            kilobytes = Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]
            peak[0] = max(peak[0], int(kilobytes))
            time.sleep(0.02)

    threading.Thread(target=sample, daemon=True).start()
    began = time.perf_counter()
    source = fetch_source(folder, settings)
    build_dataset(
        scan_dataset(
            source, given, lambda side: Preprocessing(size=min(side, 224)), settings.limits
        )
    )
    print(json.dumps([time.perf_counter() - began, peak[0] / 1024]))


def growth(site, title, originals, count):
    """Bytes after a JPEG's end make it a new file with the same cost to decode."""
    from tests.support.images import write

    def add(numbers):
        for n in numbers:
            name, content = originals[n % len(originals)]
            write(folder, {f"{name.split('/')[-2]}/{n}.jpg": content + str(n).encode()})
        os.sync()

    def measure(cold):
        if cold:
            shutil.rmtree(site.home / "cache", ignore_errors=True)
        return json.loads(site.call("python", Path(__file__).resolve(), folder).stdout)

    folder = site.folder / title
    add(range(count))
    small_seconds, small_mb = measure(cold=True)
    add(range(count, 10 * count))
    seconds, mb = measure(cold=True)
    add(range(10 * count, 10 * count + count // 10))
    again, _ = measure(cold=False)
    shutil.rmtree(folder)
    title = f"{title}, {count:,} to {10 * count:,}"
    return (
        (f"{title}: {small_seconds:.2f} s to {seconds:.2f} s (12x)", seconds <= 12 * small_seconds),
        (f"{title}: {small_mb:.0f} MB to {mb:.0f} MB (1.5x)", mb < 1.5 * small_mb),
        (f"{title}: 1% more in {again:.2f} s, {again / seconds:.1%} (10%)", again <= seconds / 10),
    )


def within_memory_limit(site, dataset):
    """The limit holds for the flow, torchrun and the rank, each. It counts reserved pages too."""
    limited = (
        "import resource, sys; from pixkiln.deployments._cli.app import main; "
        f"resource.setrlimit(resource.RLIMIT_DATA, ({MEMORY_LIMIT},) * 2); sys.exit(main())"
    )
    flags = "--recipe", "sprint", "--image-size", 144, "--epochs", 0.05, "--batch-size", 32
    done = site.call("python", "-c", limited, "train", "--dataset", dataset, *flags, "--json")
    accuracy = json.loads(done.stdout)["accuracy"]
    size = sum(pack.stat().st_size for pack in site.home.glob("cache/pixels/144px*/*/pixels"))
    text = f"{size / 2**30:.1f} GiB of pixels train to {accuracy:.0%} under a limit of 2 GiB"
    return text, size > MEMORY_LIMIT and accuracy > 0.15


def main():
    from benchmarks.rig import ANTS_BEES, CIFAR, conclude, files_of, scratch_site

    with scratch_site() as site:
        photos = [item for item in files_of(ANTS_BEES).items() if item[0].endswith(".jpg")]
        checks = growth(site, "photos", photos, 2000)
        checks += growth(site, "thumbnails", list(files_of(CIFAR).items()), 6000)
        conclude(*checks, within_memory_limit(site, CIFAR))


if __name__ == "__main__":
    prepare(sys.argv[1]) if sys.argv[1:] else main()

"""Accuracy and wall-clock time with default parameters and an empty cache.

It trains on CIFAR-10, and labels its test images. quality.py does the same for photos.
"""

import csv
import json
import time
from pathlib import Path

from benchmarks.rig import CIFAR, check_targets, scratch_site

MIN_CIFAR_ACCURACY = 0.78
MAX_SECONDS = 300


def time_deployment(site, deployment, **parameters):
    """Run a deployment to its end with Prefect's own command. Returns the seconds that it took."""
    flags = []
    for name, value in parameters.items():
        flags += ["-p", f"{name}={value}"]
    start = time.monotonic()
    site.prefect("deployment", "run", deployment, *flags, "--watch")
    return time.monotonic() - start


def check_cifar(site):
    seconds = time_deployment(site, "train/cifar", dataset=CIFAR, output=site.folder)
    result = json.loads((site.folder / "result.json").read_text())
    accuracy = result["accuracy"]

    site.call("python", "-m", "tarfile", "-e", CIFAR, "cifar")
    images = site.folder / "cifar/test"
    output = site.folder / "rows.csv"
    predict_seconds = time_deployment(site, "predict/folder", images=images, output=output)
    rows = list(csv.DictReader(output.read_text().splitlines()))
    correct = sum(Path(row["path"]).parent.name == row["label"] for row in rows)
    predict_accuracy = correct / len(rows)

    return [
        (f"train/cifar: {accuracy:.2%} ({MIN_CIFAR_ACCURACY:.0%})", accuracy >= MIN_CIFAR_ACCURACY),
        (
            f"train/cifar: {seconds:.0f} s, {result['train_seconds']:.0f} training ({MAX_SECONDS})",
            seconds < MAX_SECONDS,
        ),
        (
            f"predict/folder: {predict_accuracy:.2%} of {len(rows):,} files, "
            f"{predict_seconds:.0f} s (same)",
            predict_accuracy == accuracy,
        ),
    ]


def main():
    with scratch_site() as site:
        site.up()
        checks = check_cifar(site)
    check_targets(*checks)


if __name__ == "__main__":
    main()

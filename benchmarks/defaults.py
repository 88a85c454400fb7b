"""The defaults from a cold cache, by the clock on the wall: CIFAR-10, then a folder of photos."""

import csv
import json
import time
from pathlib import Path

from benchmarks.rig import ANTS_BEES, CIFAR, conclude, scratch_site


def timed(call, *arguments):
    began = time.monotonic()
    return call(*arguments), time.monotonic() - began


def watch(site, deployment, **parameters):
    flags = [word for key, value in parameters.items() for word in ("-p", f"{key}={value}")]
    return timed(site.prefect, "deployment", "run", deployment, *flags, "--watch")[1]


if __name__ == "__main__":
    with scratch_site() as site:
        site.up()
        seconds = watch(site, "train/cifar", dataset=CIFAR, output=site.folder)
        cifar = json.loads((site.folder / "result.json").read_text())
        site.call("python", "-m", "tarfile", "-e", CIFAR, "cifar")
        rows_file = site.folder / "rows.csv"
        predicting = watch(
            site, "predict/folder", images=site.folder / "cifar/test", output=rows_file
        )
        rows = list(csv.DictReader(rows_file.read_text().splitlines()))
        predicted = sum(Path(r["path"]).parent.name == r["label"] for r in rows) / len(rows)
        photos, photo_seconds = timed(site.json, "train", "--dataset", ANTS_BEES)
    conclude(
        (f"train/cifar: {cifar['accuracy']:.2%} (78%)", cifar["accuracy"] >= 0.78),
        (
            f"train/cifar: {seconds:.0f} s, {cifar['train_seconds']:.0f} training (300)",
            seconds < 300,
        ),
        (
            f"predict/folder: {predicted:.2%} of {len(rows):,} files, {predicting:.0f} s (same)",
            predicted == cifar["accuracy"],
        ),
        (f"ants and bees: {photos['accuracy']:.2%} (93%)", photos["accuracy"] >= 0.93),
        (f"ants and bees: {photo_seconds:.0f} s (300)", photo_seconds < 300),
    )

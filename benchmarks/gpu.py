"""`speedrun` on CIFAR-10, on a GPU. It needs only model_zoo:

    PYTHONPATH=.src python -m benchmarks.gpu cifar10-jpeg.tar.gz --peer "python airbench94.py"

A peer is a command of your own that trains on the same GPU, and prints its own time and accuracy.
`CIFAR_NPZ` gives it a file of the decoded images: train, train_labels, test and test_labels.
"""

import argparse
import json
import os
import statistics
import subprocess
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.parts import share_of_the_limit
from pixkiln.model_zoo import Classifier
from pixkiln.model_zoo._card import ModelCard, Preprocessing
from pixkiln.model_zoo._images import read_pixels
from pixkiln.model_zoo._job import JobSpec
from pixkiln.model_zoo._packs import ROW
from pixkiln.model_zoo._recipes import RECIPES
from pixkiln.model_zoo._trainer.loop import Trainer
from pixkiln.model_zoo._trainer.session import Session
from pixkiln.model_zoo._trainer.stopping import StopRequest

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def decode(archive_path):
    """Return the class names, and the arrays of `CIFAR_NPZ`. Files are named split/class/image."""
    with tarfile.open(archive_path) as archive:
        files = {
            member.name: archive.extractfile(member).read() for member in archive if member.isfile()
        }
    labels = {name: name.split("/")[1] for name in files}
    classes = sorted(set(labels.values()))
    preprocessing = Preprocessing(size=32)
    arrays = {}
    for split in ("train", "test"):
        names = [name for name in files if name.startswith(split)]
        arrays[split] = np.stack([read_pixels(files[name], preprocessing) for name in names])
        arrays[f"{split}_labels"] = np.array([classes.index(labels[name]) for name in names])
    return classes, arrays


def write_job(scratch, classes, arrays, recipe):
    """Write a job without validation images to a new folder in `scratch`, and return the folder."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    rows = np.zeros(len(arrays["train"]), ROW)
    rows["row"] = np.arange(len(rows))
    rows["label"] = arrays["train_labels"]
    arrays["train"].tofile(folder / "pixels")
    np.save(folder / "train.npy", rows)
    np.save(folder / "val.npy", rows[:0])
    (folder / "seen.bin").touch()
    preprocessing = Preprocessing(size=32, views=recipe.views, mean=IMAGENET_MEAN, std=IMAGENET_STD)
    card = ModelCard(network=recipe.network, classes=tuple(classes), preprocessing=preprocessing)
    use_gpu = torch.cuda.is_available()
    JobSpec(recipe=recipe, card=card, packs=["pixels"], identity="", use_gpu=use_gpu).write(folder)
    return folder


def train_and_test(folder, arrays):
    """Return the training time in seconds, and the test accuracy."""
    Trainer(Session(folder, StopRequest())).run()
    seconds = json.loads((folder / "result.json").read_text())["train_seconds"]
    predictions = Classifier.load(folder / "model")._probabilities(arrays["test"]).argmax(1)
    return seconds, (predictions == arrays["test_labels"]).mean()


def measure(archive_path, peers, recipe):
    classes, arrays = decode(archive_path)
    with tempfile.TemporaryDirectory() as scratch:
        runs = []
        for seed in range(4):
            folder = write_job(scratch, classes, arrays, replace(recipe, seed=seed))
            runs.append(train_and_test(folder, arrays))
        bare_seconds, real_seconds = share_of_the_limit(write_job(scratch, classes, arrays, recipe))
        first_seconds, _ = runs[0]
        seconds, accuracies = zip(*runs[1:], strict=True)
        print(
            f"First run, with the warm-up that every job pays: {first_seconds:.2f} s\n"
            f"Three more: {statistics.median(seconds):.2f} s ({min(seconds):.2f} to "
            f"{max(seconds):.2f}), mean accuracy {statistics.mean(accuracies):.2%}\n"
            f"Share of the limit: {bare_seconds / real_seconds:.1%}",
            flush=True,
        )
        npz_path = Path(scratch, "cifar.npz")
        np.savez(npz_path, **arrays)
        environment = os.environ | {"CIFAR_NPZ": str(npz_path)}
        for peer in peers:
            subprocess.run(peer, shell=True, check=True, env=environment)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive")
    parser.add_argument("--peer", action="append", default=[])
    options = parser.parse_args()
    if not torch.cuda.is_available():
        print("Skipped: there is no GPU.")
        return
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    measure(options.archive, options.peer, RECIPES["speedrun"])


if __name__ == "__main__":
    main()

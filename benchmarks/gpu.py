"""Check pixkiln on a GPU, time it beside its peers, and print a table for a bug report.

    PYTHONPATH=.src python -m benchmarks.gpu cifar10-jpeg.tar.gz --peer "python airbench94.py"

It needs torch, torchvision, timm and pytest, and no network. A `--peer` is a command of your own
that trains on CIFAR-10, and prints its own time and accuracy. `CIFAR_NPZ` gives it a file of the
decoded images: train, train_labels, test and test_labels.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from benchmarks import gpu_peers
from benchmarks.parts import clock
from pixkiln.model_zoo.card import ModelCard, Preprocessing
from pixkiln.model_zoo.images.decoder import read_pixels
from pixkiln.model_zoo.images.packs import PROBE_ROW, ROW
from pixkiln.model_zoo.job import JobSpec
from pixkiln.model_zoo.model.engine import Engine
from pixkiln.model_zoo.recipes import RECIPES
from pixkiln.model_zoo.trainer.ranks import Ranks
from tests.support.jobs import train_in_process

REPOSITORY = Path(__file__).parents[1]
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
SPEEDRUN = RECIPES["speedrun"]
PHOTOS = 4096
PHOTO_SIZE = 224
FINE_TUNING = {"epochs": 3, "batch_size": 128}
PEER_NETWORKS = {"resnet50": "resnet50", "dinov2_base": "vit_base_patch14_dinov2"}


def check_correctness():
    """The tests of compilation take minutes, and are left to `pytest`."""
    tests = ["tests/model_zoo/test_gpu.py", "-k", "not compile"]
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", *tests]
    process = subprocess.run(command, cwd=REPOSITORY, stdout=subprocess.PIPE, text=True)
    if process.returncode:
        print(process.stdout, file=sys.stderr)
    return process.returncode == 0, process.stdout.splitlines()[-1]


def decode(archive_path):
    """Return the arrays of `CIFAR_NPZ`. The archive's files are named split/class/image."""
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
    return arrays


def train(scratch, pixels, labels, recipe):
    """Train without validation images. Returns the seconds, and the model."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    rows = np.zeros(len(pixels), ROW)
    rows["row"] = np.arange(len(rows))
    rows["label"] = labels
    probe_rows = np.zeros(len(rows), PROBE_ROW)
    probe_rows["fold"] = np.random.default_rng(0).permutation(len(rows)) % 5
    pixels.tofile(folder / "pixels")
    np.save(folder / "train.npy", rows)
    np.save(folder / "val.npy", rows[:0])
    np.save(folder / "probe.npy", probe_rows)
    (folder / "seen.bin").touch()
    preprocessing = Preprocessing(size=pixels.shape[1], views=recipe.views, **IMAGENET)
    classes = tuple(map(str, range(labels.max() + 1)))
    card = ModelCard(network=recipe.network, classes=classes, preprocessing=preprocessing)
    JobSpec(recipe=recipe, card=card, packs=["pixels"], identity="", use_gpu=True).write(folder)
    return train_in_process(folder)["train_seconds"], Engine(folder / "model")


def speedrun_rows(scratch, arrays):
    runs = []
    for seed in range(4):
        recipe = replace(SPEEDRUN, seed=seed)
        seconds, engine = train(scratch, arrays["train"], arrays["train_labels"], recipe)
        predictions = engine.outputs(arrays["test"])[0].argmax(1)
        runs.append((seconds, (predictions == arrays["test_labels"]).mean()))
    seconds, accuracies = zip(*runs[1:], strict=True)
    yield "`speedrun`, first run", f"{runs[0][0]:.2f} s", ""
    figure = f"{statistics.median(seconds):.2f} s, {statistics.mean(accuracies):.2%}"
    yield "`speedrun`, three more runs", figure, ""


def peer_rows(scratch, arrays, commands):
    npz_path = Path(scratch, "cifar.npz")
    np.savez(npz_path, **arrays)
    environment = os.environ | {"CIFAR_NPZ": str(npz_path)}
    for command in commands:
        output = subprocess.check_output(command, shell=True, env=environment, text=True)
        yield f"`{command}`", "", output.strip().rpartition("\n")[2]


def photo_rows(scratch):
    """Speed does not depend on the pixels or the weights, so both are random."""
    pixels = np.random.default_rng(0).integers(0, 256, (PHOTOS, PHOTO_SIZE, PHOTO_SIZE, 3), "u1")
    labels = np.arange(PHOTOS) % 10

    def row(work, images, seconds, peer_seconds):
        rates = (f"{images / each:,.0f} images/s" for each in (seconds, peer_seconds))
        return f"{work}: {peer_seconds / seconds:.2f} times the peer", *rates

    probe = replace(RECIPES["probe"], network="dinov2_base")
    seconds, _ = train(scratch, pixels, labels, probe)
    peer_seconds = gpu_peers.probe(PEER_NETWORKS[probe.network], pixels, labels)
    yield row("`probe`", PHOTOS, seconds, peer_seconds)

    for network, peer_network in PEER_NETWORKS.items():
        recipe = replace(RECIPES["finetune"], network=network, **FINE_TUNING)
        seconds, engine = train(scratch, pixels, labels, recipe)
        peer_seconds = gpu_peers.fine_tune(peer_network, pixels, labels, **FINE_TUNING)
        yield row(f"Fine-tuning {network}", recipe.epochs * PHOTOS, seconds, peer_seconds)
        for _ in range(2):  # The first pass is a warm-up.
            start = clock()
            engine.outputs(pixels)
        seconds = clock() - start
        yield row(
            f"Predicting, {network}", PHOTOS, seconds, gpu_peers.predict(peer_network, pixels)
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive")
    parser.add_argument("--peer", action="append", default=[])
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("There is no GPU.")
    is_correct, summary = check_correctness()
    arrays = decode(options.archive)
    rows = [("Work", "pixkiln", "Peer"), ("---",) * 3, ("Tests", summary, "")]
    with tempfile.TemporaryDirectory() as scratch, patch.object(Ranks, "emit_from_first"):
        rows += speedrun_rows(scratch, arrays)
        rows += peer_rows(scratch, arrays, options.peer)
        rows += photo_rows(scratch)
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))
    sys.exit(0 if is_correct else 1)


if __name__ == "__main__":
    main()

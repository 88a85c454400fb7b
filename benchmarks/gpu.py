"""`speedrun` on CIFAR-10, on a GPU. It needs only model_zoo:

    PYTHONPATH=.src python -m benchmarks.gpu cifar10-jpeg.tar.gz --peer "python airbench94.py"

A peer is a command of your own that trains on the same card. It gets the decoded pixels as
`CIFAR_NPZ` (train, train_labels, test, test_labels), and prints its own time and accuracy.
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
from pixkiln.model_zoo._trainer.stopping import StopRequest


def decode(archive):
    with tarfile.open(archive) as members:
        files = {m.name: members.extractfile(m).read() for m in members if m.isfile()}
    classes, arrays = sorted({name.split("/")[1] for name in files}), {}
    for split in ("train", "test"):
        names = [name for name in files if name.startswith(split)]
        arrays[split] = np.stack(
            [read_pixels(files[name], Preprocessing(size=32)) for name in names]
        )
        arrays[f"{split}_labels"] = np.array([classes.index(n.split("/")[1]) for n in names])
    return classes, arrays


def stage(folder, classes, arrays, recipe):
    rows = np.zeros(len(arrays["train"]), ROW)
    rows["row"], rows["label"] = np.arange(len(rows)), arrays["train_labels"]
    arrays["train"].tofile(folder / "pixels")
    np.save(folder / "train.npy", rows)
    np.save(folder / "val.npy", rows[:0])
    (folder / "seen.bin").touch()
    scales = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
    steps = Preprocessing(size=32, views=recipe.views, **scales)
    card = ModelCard(network=recipe.network, classes=tuple(classes), preprocessing=steps)
    gpu = torch.cuda.is_available()
    JobSpec(recipe=recipe, card=card, packs=["pixels"], identity="", use_gpu=gpu).write(folder)
    return folder


def measure(archive, peers, recipe):
    (classes, arrays), runs = decode(archive), []
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(4):
            folder = stage(
                Path(tempfile.mkdtemp(dir=scratch)), classes, arrays, replace(recipe, seed=seed)
            )
            Trainer(folder, StopRequest()).run()
            guesses = Classifier.load(folder / "model")._probabilities(arrays["test"]).argmax(1)
            seconds = json.loads((folder / "result.json").read_text())["train_seconds"]
            runs.append((seconds, (guesses == arrays["test_labels"]).mean()))
        limit, real = share_of_the_limit(stage(Path(scratch), classes, arrays, recipe))
        seconds, scores = zip(*runs[1:], strict=True)
        print(
            f"First run, with the warm-up that every job pays: {runs[0][0]:.2f} s\n"
            f"Three more: {statistics.median(seconds):.2f} s ({min(seconds):.2f} to "
            f"{max(seconds):.2f}), mean accuracy {statistics.mean(scores):.2%}\n"
            f"Share of the limit: {limit / real:.1%}",
            flush=True,
        )
        np.savez(path := Path(scratch, "cifar.npz"), **arrays)
        for peer in peers:
            subprocess.run(peer, shell=True, check=True, env=os.environ | {"CIFAR_NPZ": str(path)})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive")
    parser.add_argument("--peer", action="append", default=[])
    given = parser.parse_args()
    if torch.cuda.is_available():
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
        measure(given.archive, given.peer, RECIPES["speedrun"])
    else:
        print("Skipped: there is no GPU.")

"""Other people's ways to train on the same images, and what their scripts share.

Each script runs in an environment of its own, which `make peers` installs, and `run.py` starts it.
It reads FOLDER/train/CLASS/* and FOLDER/test/*, and writes FOLDER/predictions.json.
"""

import argparse
import json
import math
from pathlib import Path

PREDICTIONS = "predictions.json"


def argument_parser(description):
    parser = argparse.ArgumentParser(description=description.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    return parser


def training_images(folder):
    return sorted(folder.glob("train/*/*"))


def unlabelled_images(folder):
    return sorted(folder.glob("test/*"))


def warmup_cosine(progress, warmup=0.1):
    """The share of the peak learning rate, at a share of the run."""
    if progress < warmup:
        return max(progress / warmup, 0.1)
    return (1 + math.cos(math.pi * min(1, (progress - warmup) / (1 - warmup)))) / 2


def likeliest(classes, probabilities):
    """A row of predictions for each row of an array of probabilities."""
    return [
        {"label": classes[int(row.argmax())], "confidence": float(row.max())}
        for row in probabilities
    ]


def write_predictions(folder, method, rows):
    """`method` says what was chosen. `rows` are in the order of `unlabelled_images`."""
    (folder / PREDICTIONS).write_text(json.dumps({"method": method, "rows": rows}))

"""Job folders made by hand, and the trainer run on them."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np

from pixkiln.model_zoo._card import ModelCard, Preprocessing
from pixkiln.model_zoo._events import parse
from pixkiln.model_zoo._job import JobSpec
from pixkiln.model_zoo._packs import ROW
from pixkiln.model_zoo._recipes import RECIPES
from pixkiln.model_zoo._trainer.loop import Trainer
from pixkiln.model_zoo._trainer.stopping import StopRequest
from pixkiln.tasks._launch.command import torchrun


def make_job(folder, recipe="sprint", *, images=96, val=24, size=16, job=None, **changes):
    """Three classes, told apart by which colour is a little brighter."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = np.zeros(images + val, ROW)
    rows["row"] = np.arange(len(rows))
    rows["label"] = rows["row"] % 3
    pixels = np.random.default_rng(0).integers(0, 160, (len(rows), size, size, 3), np.uint8)
    pixels[rows["row"], :, :, rows["label"]] += 60
    pixels.tofile(folder / "pixels")
    np.save(folder / "train.npy", rows[:images])
    np.save(folder / "val.npy", rows[images:])
    (folder / "seen.bin").write_bytes(b"")
    recipe = replace(RECIPES[recipe], **{"epochs": 2, "batch_size": 24, **changes})
    steps = Preprocessing(size=size, views=recipe.views)
    card = ModelCard(network=recipe.network, classes=("r", "g", "b"), preprocessing=steps)
    spec = JobSpec(recipe=recipe, card=card, packs=["pixels"], identity="test", **job or {})
    spec.write(folder)
    return folder


class StopAfter(StopRequest):
    """Asks to stop once the trainer has looked so many times."""

    def __init__(self, looks):
        self.looks = looks

    @property
    def requested(self):
        self.looks -= 1
        return self.looks < 0


def train_here(folder, stop=None):
    return result(folder) if Trainer(folder, stop or StopRequest()).run() else None


def start_ranks(folder, count):
    command = torchrun(sys.executable, str(folder), count)
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def train_ranks(folder, count):
    process = start_ranks(folder, count)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    return events_in(output)


def events_in(output, kind=None):
    return [e for e in map(parse, output.splitlines()) if e and kind in (None, e["kind"])]


def result(folder):
    return json.loads((folder / "result.json").read_text())

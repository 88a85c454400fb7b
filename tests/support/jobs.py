"""Tiny job folders, and ways to run the trainer on them."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np

from pixkiln.model_zoo.card import ModelCard, Preprocessing
from pixkiln.model_zoo.events import parse
from pixkiln.model_zoo.images.packs import PROBE_ROW, ROW
from pixkiln.model_zoo.job import JobSpec
from pixkiln.model_zoo.recipes import RECIPES
from pixkiln.model_zoo.stopping import StopRequest
from pixkiln.model_zoo.trainer.job import run_job


def make_job(folder, recipe="sprint", *, images=96, val=24, size=16, job=None, **changes):
    """Write a job with three classes, each of which has one colour channel a little brighter.

    `changes` are fields of the recipe, and `job` holds fields of the JobSpec.
    """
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
    if recipe.probe:
        probe_rows = np.zeros(len(rows), PROBE_ROW)
        probe_rows["group"] = rows["row"]
        probe_rows["fold"] = rows["row"] % 5
        np.save(folder / "probe.npy", probe_rows)
    preprocessing = Preprocessing(size=size, views=recipe.views)
    card = ModelCard(network=recipe.network, classes=("r", "g", "b"), preprocessing=preprocessing)
    spec = JobSpec(recipe=recipe, card=card, packs=["pixels"], identity="test", **(job or {}))
    spec.write(folder)
    return folder


def change_card(folder, **changes):
    spec = JobSpec.read(folder)
    replace(spec, card=replace(spec.card, **changes)).write(folder)


def make_multi_label(folder):
    """Turn a job's three classes into the empty set of labels, and two sets of two."""
    np.save(folder / "label_sets.npy", np.array([[0, 0, 0], [1, 1, 0], [0, 1, 1]], bool))
    change_card(folder, multi_label=True)


class StopAfter(StopRequest):
    """Requests a stop once the trainer has checked for one this many times."""

    def __init__(self, checks):
        self.checks_left = checks

    @property
    def requested(self):
        self.checks_left -= 1
        return self.checks_left < 0


def train_in_process(folder, stop=None):
    """Train in this process. Return the result, or None if training was stopped."""
    finished = run_job(folder, stop or StopRequest())
    return result(folder) if finished else None


def start_ranks(folder, count):
    """Uses only model_zoo, because the GPU tests run where pixkiln.tasks cannot be imported."""
    torchrun = [sys.executable, "-m", "torch.distributed.run"]
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={count}"]
    command = [*torchrun, *options, "--module", "pixkiln.model_zoo.trainer", str(folder)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def train_ranks(folder, count):
    """Train under torchrun, and return the events."""
    process = start_ranks(folder, count)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    return events_in(output)


def events_in(output, kind=None):
    events = [parse(line) for line in output.splitlines()]
    return [event for event in events if event and kind in (None, event["kind"])]


def result(folder):
    return json.loads((folder / "result.json").read_text())

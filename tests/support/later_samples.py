"""Samples of the formats that release 0.1 lacks. `samples.py` stores them with the others."""

import json
from dataclasses import asdict, replace

import numpy as np
import torch
from PIL import Image

from pixkiln.model_zoo import Classifier
from pixkiln.model_zoo.atomic import write_json
from pixkiln.model_zoo.card import ModelCard, Preprocessing, read_card
from pixkiln.model_zoo.networks.build import build_network
from pixkiln.tasks.config.recipes import Range
from pixkiln.tasks.data import manifest
from pixkiln.tasks.evaluation.calibration import calibrate
from pixkiln.tasks.storage.outputs import writing_output
from pixkiln.tasks.tuning.study import Study
from pixkiln.tasks.tuning.trials import TrialResult
from tests.support.calibrated import finished_job, swatch, swatch_dataset
from tests.support.images import write
from tests.support.jobs import StopAfter, make_job, train_in_process


def make_later_samples(folder, scratch):
    expected = {
        "multi_label": _make_multi_label_model(folder, scratch),
        "probe": _make_probe_job(folder, scratch),
        "dinov2": dinov2_outputs(),
    }
    (folder / "expected-later.json").write_text(json.dumps(expected))
    _make_search(folder)
    with writing_output(folder / "output/report.html") as draft:
        draft.path.write_text("Only its digest shows that pixkiln wrote this.")


def multi_label_predictions(folder):
    classifier = Classifier.load(folder / "multi_label/model", trust_code=True)
    return classifier.predict(sorted(folder.glob("multi_label/images/*")))


def open_search(folder):
    space = {"lr": Range(low=0.01, high=1, log=True)}
    return Study(folder / "search/study.db", space, {"lr": 0.1}, max_trials=3)


def dinov2_outputs():
    """A stored DINOv2 is too large for a sample, so its weights come from a fixed generator."""
    preprocessing = Preprocessing(size=28)
    card = ModelCard(network="dinov2_small", classes=("a", "b"), preprocessing=preprocessing)
    network = build_network(card).eval()
    generator = np.random.RandomState(0)

    def noise(shape):
        return torch.from_numpy(generator.uniform(-0.1, 0.1, shape)).float()

    shapes = sorted((name, tensor.shape) for name, tensor in network.state_dict().items())
    network.load_state_dict({name: noise(shape) for name, shape in shapes})
    with torch.no_grad():
        logits, embedding = network.logits_and_embedding(10 * noise((1, 3, 28, 28)))
    return [*logits[0].tolist(), *embedding[0, ::96].tolist()]


def _make_multi_label_model(folder, scratch):
    """It is calibrated, and has a reference and a value range. Its manifest has lists of labels."""
    label_sets = (("red",), ("green",), ("green", "blue"))
    data = swatch_dataset(scratch / "swatches", label_sets, each=60)
    job = finished_job(scratch / "multi_label", data)
    calibrate(job, data, 0.7)
    card = read_card(job / "model")
    preprocessing = replace(card.preprocessing, decoder_version=2, value_range=(0, 4095))
    write_json(job / "model/model.json", replace(card, preprocessing=preprocessing).to_json())

    target = folder / "multi_label"
    images = {"1.png": swatch(1000, "red"), "2.png": swatch(1001, "green", "blue")}
    write(target / "images", images)
    stranger = Image.new("RGB", (16, 16), "red")
    stranger.paste("cyan", (0, 0, 7, 16))
    stranger.save(target / "images/3.png")
    (job / "model").rename(target / "model")
    entries = manifest.read_manifest(data.folder / manifest.MANIFEST_FILE)
    without_local_paths = [
        replace(entry, file=replace(entry.file, location=entry.file.name)) for entry in entries
    ]
    manifest.write_manifest(target / manifest.MANIFEST_FILE, without_local_paths)
    return [asdict(prediction) for prediction in multi_label_predictions(folder)]


def _make_probe_job(folder, scratch):
    """It was stopped while it computed features."""
    options = {"network": "simple_cnn", "size": 4, "images": 24, "val": 6}
    job = make_job(folder / "probe", "probe", **options)
    assert train_in_process(job, StopAfter(0)) is None
    return train_in_process(make_job(scratch / "probe", "probe", **options))["validation"]


def _make_search(folder):
    """One trial is complete, and the second was interrupted."""
    study = open_search(folder)
    outcome = {"state": "complete", "score": 0.5, "seconds": 1, "cost_usd": None, "job_id": "a"}
    study.finish(TrialResult(**vars(study.start_next(None)), **outcome))
    study.start_next(time_limit_minutes=7)

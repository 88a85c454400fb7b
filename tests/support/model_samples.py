"""A sample of each kind of model folder that release 0.2 lacks. Add a new kind to `MAKERS`."""

import json
import math
from dataclasses import asdict, replace

import numpy as np
import torch
from PIL import Image

from pixkiln.model_zoo import Classifier
from pixkiln.model_zoo.card import ANOMALY, ModelCard, Preprocessing, read_card
from pixkiln.model_zoo.model.weights import write_model
from pixkiln.model_zoo.networks.build import build_network
from pixkiln.model_zoo.networks.detector import log_scores, nearest_distances
from pixkiln.model_zoo.recipes import RECIPES
from pixkiln.tasks.data.prepared import build_dataset
from pixkiln.tasks.evaluation.calibration import calibrate
from pixkiln.tasks.jobs.jobs import Job, JobRecord
from pixkiln.tasks.planning.selection import Candidate, HeldOutScore, Selection
from tests.support.calibrated import finished_job, stranger, swatch, tinted, tinted_files
from tests.support.data import look
from tests.support.images import write
from tests.support.models import add_cascade

_PERIOD = 1021


def make_model_samples(folder, scratch):
    images = {f"{red}.png": tinted(5000, red) for red in (30, 110, 200)}
    write(folder / "images", images | {"blue.png": swatch(5000, "blue"), "other.png": stranger()})
    expected = {}
    for name, make in MAKERS.items():
        make(folder / name, scratch / name)
        found = predictions(folder, name)
        confidences = [each["top_k"][0][1] for each in found]
        assert np.ptp(confidences) > 0.01, f"{name} would hide a change: {confidences}"
        expected[name] = {
            "format_version": read_card(folder / name / "model").format_version,
            "predictions": found,
        }
    (folder / "expected.json").write_text(json.dumps(expected))


def predictions(folder, name):
    classifier = Classifier.load(folder / name / "model", device="cpu", trust_code=True)
    return [asdict(each) for each in classifier.predict(sorted(folder.glob("images/*")), top_k=3)]


def _repeating_network(card):
    """Its weights repeat a short pattern, so that even DINOv2 packs into a few kilobytes."""
    network = build_network(card).eval()
    pattern = torch.from_numpy(np.random.RandomState(0).uniform(-1, 1, _PERIOD)).float()
    for name, tensor in network.state_dict().items():
        if not tensor.is_floating_point():
            continue
        values = pattern.repeat(tensor.numel() // _PERIOD + 1)[: tensor.numel()].view(tensor.shape)
        if tensor.squeeze().ndim > 1:
            tensor.copy_(values * math.sqrt(3 / tensor[0].numel()))
        else:
            tensor.copy_(values / 10 + name.endswith(("weight", "running_var")))
    return network


def _target_recall(folder, scratch):
    data = build_dataset(look(write(scratch, tinted_files())))
    calibrate(finished_job(folder, data), data, 0.8, {"red": 0.9})


def _convnet(folder, scratch):
    """It averages turned views, and has won a selection. `folder` is the run's first job."""
    preprocessing = Preprocessing(size=32, views="turns", decoder_version=2)
    card = ModelCard(network="convnext_atto", classes=("a", "b", "c"), preprocessing=preprocessing)
    write_model(folder / "model", card, _repeating_network(card).state_dict(), b"")

    trial = replace(RECIPES["convnet"], image_size=32, epochs=6, views="turns")
    poor, good = HeldOutScore(accuracy=0.6, brier=0.5), HeldOutScore(accuracy=0.9, brier=0.125)
    candidates = [
        Candidate(recipe=RECIPES["sprint"], job_id="a", state="lost", images=40, score=poor),
        Candidate(recipe=RECIPES["probe"], job_id="b", state="failed", note="No weights."),
        Candidate(recipe=trial, job_id="c", state="leads", score=good, rival_score=poor),
    ]
    winner = replace(trial, epochs=24)
    selection = Selection(question="q", images=200, candidates=candidates, winner=winner)
    selection.save(Job("a", JobRecord(settings={}), folder))
    selection.add_to_card(folder / "model")


def _local_features(folder, scratch):
    preprocessing = Preprocessing(size=40, decoder_version=2)
    card = ModelCard(network="resnet18_local", classes=("a", "b", "c"), preprocessing=preprocessing)
    write_model(folder / "model", card, _repeating_network(card).state_dict(), b"")


@torch.no_grad()
def _detector(folder, scratch):
    """Its bank has the four patches of each of two green images."""
    card = ModelCard(
        network="dinov2_small",
        classes=("good", ANOMALY),
        preprocessing=Preprocessing(size=28, decoder_version=2),
        bank_size=8,
    )
    network = _repeating_network(card)
    colours = torch.tensor([[-0.8, 0, -0.8], [-0.6, 0, -0.8], [-0.7, 0.1, -0.8], [0, 0, -0.8]])
    patches = network.patches(colours[:, :, None, None].expand(-1, -1, 28, 28))
    network.head.bank.copy_(patches[:2].transpose(0, 1).flatten(1, 2))
    typical, unusual = log_scores(nearest_distances(patches[2:], network.head.bank))
    network.head.set_threshold(float(unusual), float(typical))
    write_model(folder / "model", card, network.state_dict(), b"")


def _cascade(folder, scratch):
    """Its first stage knows only the blue image."""
    preprocessing = Preprocessing(size=56, decoder_version=2)
    card = ModelCard(network="dinov2_small", classes=("a", "b", "c"), preprocessing=preprocessing)
    write_model(folder / "model", card, _repeating_network(card).state_dict(), b"")
    blue = np.array(Image.open(folder.parent / "images/blue.png").resize((56, 56)))
    add_cascade(folder / "model", np.stack([blue] * 3), min_similarity=0.999)


MAKERS = {
    "target_recall": _target_recall,
    "convnet": _convnet,
    "local_features": _local_features,
    "detector": _detector,
    "cascade": _cascade,
}
"""Each gets a folder in which to write `model`, and one for scratch files. Neither exists yet."""

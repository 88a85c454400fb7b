"""How often a target recall is reached on new images, and at how many false alarms.

python -m benchmarks.target_recall [--home FOLDER] [--images COUNT]

Each repeat splits a set's 1,200 images anew, with near-duplicates on one side: 700 fit the default
probe and its threshold as `train` does, and the others test it. The features are computed once,
which takes most of the time. With the same --home, a second run reuses them.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.photo_features import parser, photo_suite, prepare_labelled
from benchmarks.rig import check_targets
from pixkiln.model_zoo.images.packs import PROBE_ROW
from pixkiln.model_zoo.model.labels import SINGLE_LABEL
from pixkiln.model_zoo.model.objective import Objective
from pixkiln.model_zoo.networks.dinov2 import WIDTHS
from pixkiln.model_zoo.probe.features import FeatureSample
from pixkiln.model_zoo.probe.fitting import ProbeData, fit_probe
from pixkiln.model_zoo.probe.scenes import folds_by_scene
from pixkiln.tasks.data import prepared
from pixkiln.tasks.data.manifest import SPLITS
from pixkiln.tasks.data.splits import assign_folds
from pixkiln.tasks.evaluation.calibration import fit_calibration
from pixkiln.tasks.evaluation.held_out import HeldOut
from pixkiln.tasks.review.findings import backbone_features

CLASSES = {"solar": ("defective",), "coffee": ("rust",)}
TARGETS = (0.98, 0.95, 0.9)
REPEATS = 20
MIN_REACHED = 18


class PhotoSet:
    def __init__(self, folder, scratch):
        labels = {path: path.parent.name for path in sorted(folder.glob("*/*/*"))}
        images = prepare_labelled(labels, scratch / "labels.csv")
        data = images.data
        pixels = prepared.split_images(data, *SPLITS)
        digests = prepared.split_digests(data, *SPLITS)
        self.plan = images.plan(gpu=False)
        self.features, self.embedding_width = backbone_features(
            self.plan, "cpu", pixels, digests, scratch
        )
        self.labels = pixels.labels.astype(np.int64)
        self.groups = prepared.split_groups(data, *SPLITS)

    def resplit(self, seed, count):
        """The out-of-fold outputs of `count` images, and the logits and labels of the others."""
        places = np.random.default_rng(seed).permutation(self.groups.max() + 1)[self.groups]
        is_train = places < np.sort(places)[count]
        train, test = np.flatnonzero(is_train), np.flatnonzero(~is_train)
        features, labels = FeatureSample(self.features, train), self.labels[train]
        features.new = ()  # No feature is computed here.
        rows = np.zeros(len(train), PROBE_ROW)
        rows["group"] = self.groups[train]
        rows["fold"] = assign_folds(labels, rows["group"], self.plan.recipe.seed)
        rows["fold"] = folds_by_scene(features, labels, rows, lambda: None)
        data = ProbeData(
            features=features,
            labels=torch.from_numpy(labels),
            rows=rows,
            num_train=len(train),
            embedding_width=self.embedding_width,
            class_token_width=WIDTHS[self.plan.card.network],
        )
        objective = Objective(len(self.plan.card.classes))
        probe = fit_probe(data, objective, self.plan.recipe, lambda: None)
        held = {name: tensor.numpy() for name, tensor in probe.held_out.items()}
        held_out = HeldOut(
            logits=held["logits"],
            labels=held["labels"],
            groups=self.groups[train][held["images"]],
            is_given_validation=np.zeros(len(held["labels"]), bool),
            training=None,
        )
        logits = self.features.take(test).float() @ probe.head["weight"].T + probe.head["bias"]
        return held_out, logits, self.labels[test]


def outcome(card, split, name, target):
    """The recall and the share of false alarms on the test images."""
    held_out, logits, labels = split
    card = replace(card, calibration=fit_calibration(held_out, card, 0.95, {name: target}))
    probabilities = (logits / card.calibration.temperature).softmax(1)
    predicted = SINGLE_LABEL.decide(probabilities, torch.tensor(card.class_thresholds)).label
    index = card.classes.index(name)
    is_flagged = predicted.numpy() == index
    return is_flagged[labels == index].mean(), is_flagged[labels != index].mean()


def report(title, card, splits):
    """Print each target's figures, and return the checks of the highest target."""
    checks = []
    for name in CLASSES[title]:
        for target in TARGETS:
            recalls, alarms = np.transpose([outcome(card, each, name, target) for each in splits])
            reached = int((recalls >= target).sum())
            text = (
                f"{title}, {name}={target}: reached in {reached} of {len(splits)}; recall "
                f"{recalls.mean():.1%}, lowest {recalls.min():.1%}; false alarms "
                f"{alarms.mean():.1%} ({alarms.min():.1%} to {alarms.max():.1%})"
            )
            if target == max(TARGETS):
                checks.append((text, reached >= MIN_REACHED))
            else:
                print(text, flush=True)
    return checks


def main():
    arguments = parser(__doc__).parse_args()
    checks = []
    with photo_suite(arguments.home, CLASSES, ("train", "test")) as suite:
        for title in CLASSES:
            with tempfile.TemporaryDirectory() as scratch:
                photos = PhotoSet(suite / title, Path(scratch))
                splits = [photos.resplit(seed, arguments.images) for seed in range(REPEATS)]
            checks += report(title, photos.plan.card, splits)
    check_targets(*checks)


if __name__ == "__main__":
    main()

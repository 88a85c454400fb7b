"""Whether the images that `predict` chooses for labelling teach more than random ones.

python -m benchmarks.labelling [--home FOLDER] [--images COUNT]

Each repeat splits a set's training images anew: 60 labelled at the start, 100 to score on, and the
rest to choose from. The model is a linear probe on DINOv2's cached features.
"""

import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.photo_features import SETS, parser, photo_suite, prepare_labelled, sample_of
from pixkiln.model_zoo.images.packs import PackedImages
from pixkiln.model_zoo.model.labels import SINGLE_LABEL
from pixkiln.model_zoo.model.objective import Objective
from pixkiln.model_zoo.model.top_k import sketch
from pixkiln.model_zoo.probe.features import FeatureSample
from pixkiln.model_zoo.probe.fitting import cross_validate
from pixkiln.model_zoo.probe.regression import Regression
from pixkiln.tasks.data import prepared
from pixkiln.tasks.data.manifest import SPLITS
from pixkiln.tasks.data.splits import assign_folds
from pixkiln.tasks.evaluation.thresholds import fit_temperature
from pixkiln.tasks.prediction.labelling import rank
from pixkiln.tasks.review.findings import backbone_features

REPEATS = 12
START = 60
SCORED = 100
BUDGETS = (20, 60)


class PhotoSet:
    def __init__(self, folder, count, scratch):
        images = prepare_labelled(sample_of(folder, count), scratch / "labels.csv")
        data = images.data
        rows = prepared.split_rows(data, *SPLITS)
        pixels = PackedImages(prepared.pack_paths(data), rows, data.preprocessing)
        digests = prepared.split_digests(data, *SPLITS)
        plan = images.plan(gpu=False)
        self.features, embedding_width = backbone_features(plan, "cpu", pixels, digests, scratch)
        self.rows = self.features.take(slice(None)).float()
        self.sketches = sketch(self.rows[:, :embedding_width].numpy())
        self.labels = torch.from_numpy(pixels.labels)
        self.objective = Objective(len(data.classes))

    def regression(self, indices):
        sample = FeatureSample(self.features, indices)
        return Regression(sample, self.labels[indices], self.objective, lambda: None)

    def logits(self, labelled, penalty):
        """Of all images, from a head that is fitted to the `labelled` ones."""
        regression = self.regression(labelled)
        weights = regression.fit(regression.zero_weights(1), torch.ones(len(labelled), 1), penalty)
        head = regression.head(weights[..., 0])
        return self.rows @ head.weight.T + head.bias


def one_round(photos, seed):
    """The accuracy after labelling, by the way of choosing and by the number of images."""
    torch.manual_seed(seed)
    order = np.random.default_rng(seed).permutation(len(photos.labels))
    start, scored, pool = np.split(order, [START, START + SCORED])
    labels = photos.labels[start]
    folds = torch.from_numpy(assign_folds(labels.numpy(), np.arange(START), seed)).long()
    tried = cross_validate(
        photos.regression(start), photos.objective, labels, folds, torch.ones(START)
    )
    temperature = fit_temperature(tried.logits, labels, SINGLE_LABEL)
    logits = photos.logits(start, tried.penalty)[pool] / temperature
    uncertainties = 1 - logits.double().softmax(1).amax(1).numpy()
    choices = {
        "random": pool,
        "least confident": pool[np.argsort(-uncertainties)],
        "pixkiln": pool[rank(uncertainties, photos.sketches[pool], max(BUDGETS))],
    }
    accuracies = {}
    for way, chosen in choices.items():
        for budget in BUDGETS:
            logits = photos.logits(np.concatenate([start, chosen[:budget]]), tried.penalty)
            is_right = logits[scored].argmax(1) == photos.labels[scored]
            accuracies[way, budget] = 100 * is_right.double().mean().item()
    return accuracies


def report(title, rounds):
    for budget in BUDGETS:
        random = [each["random", budget] for each in rounds]
        cells = [f"{title}, {budget} labels: random {statistics.fmean(random):.1f}%"]
        for way in ("least confident", "pixkiln"):
            gains = np.array([each[way, budget] for each in rounds]) - random
            error = gains.std(ddof=1) / len(gains) ** 0.5
            cells.append(f"{way} {gains.mean():+.1f} ± {error:.1f}")
        print("; ".join(cells), flush=True)


def main():
    arguments = parser(__doc__).parse_args()
    rounds = {}
    with photo_suite(arguments.home) as suite:
        for name in SETS:
            with tempfile.TemporaryDirectory() as scratch:
                photos = PhotoSet(suite / name, arguments.images, Path(scratch))
                rounds[name] = [one_round(photos, seed) for seed in range(REPEATS)]
            report(name, rounds[name])
    report("all sets", [each for name in SETS for each in rounds[name]])


if __name__ == "__main__":
    main()

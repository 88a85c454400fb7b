"""The time of a probe's head, as a share of the time of its features: python -m benchmarks.head_fit

The features are synthetic, at the width of DINOv2-S. Like real ones, they are strongly correlated,
and the classes come in families whose members are hard to tell apart. The backbone has random
weights, which take as long as trained ones. Times are CPU seconds.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from pixkiln.model_zoo.images.packs import PROBE_ROW
from pixkiln.model_zoo.model.objective import Objective
from pixkiln.model_zoo.networks.dinov2 import Dinov2
from pixkiln.model_zoo.probe.features import Features
from pixkiln.model_zoo.probe.fitting import ProbeData, fit_probe
from pixkiln.model_zoo.recipes import RECIPES
from pixkiln.tasks.data.splits import assign_folds

IMAGE_SIZE = 224
FACTORS = 512
CLASSES_PER_FAMILY = 10


def synthetic_features(
    classes: int, each: int, width: int
) -> tuple[NDArray[np.float16], NDArray[np.int32]]:
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> NDArray[np.float32]:
        return rng.standard_normal(shape, np.float32)

    labels = rng.permutation(np.arange(classes * each, dtype=np.int32) % classes)
    families = normal(classes, FACTORS)[np.arange(classes) // CLASSES_PER_FAMILY]
    centres = families + 0.4 * normal(classes, FACTORS)
    factors = centres[labels] + normal(len(labels), FACTORS)
    variances = 1 / np.arange(1, FACTORS + 1, dtype=np.float32)
    values = factors @ (normal(FACTORS, width) * np.sqrt(variances)[:, None])
    values += 2 * normal(len(labels), width) + 3 * normal(width)
    return values.astype(np.float16), labels


def seconds_per_image(network: Dinov2) -> float:
    images = torch.randn(16, 3, IMAGE_SIZE, IMAGE_SIZE)
    with torch.no_grad():
        network.features(images[:2])
        start = time.process_time()
        network.features(images)
    return (time.process_time() - start) / len(images)


def measure(network: Dinov2, classes: int, each: int) -> tuple[float, dict[str, float]]:
    """The seconds of the whole fit, with cross-validation, and its held-out scores."""
    values, labels = synthetic_features(classes, each, network.head.in_features)
    rows = np.zeros(len(labels), PROBE_ROW)
    rows["group"] = np.arange(len(labels))
    rows["fold"] = assign_folds(labels, rows["group"], 0)
    with tempfile.TemporaryDirectory() as folder:
        features = Features(Path(folder), np.zeros(len(labels), bool), values.shape[1])
        features.new[:] = values
        data = ProbeData(
            features=features,
            labels=torch.from_numpy(labels).long(),
            rows=rows,
            num_train=len(labels),
            embedding_width=network.embedding_width,
            class_token_width=network.class_token_width,
        )
        start = time.process_time()
        probe = fit_probe(data, Objective(classes), RECIPES["probe"], lambda: None)
    return time.process_time() - start, probe.scores or {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "shapes", nargs="*", default=["10x70", "300x4", "1000x20"], help="CLASSESxIMAGES"
    )
    shapes = parser.parse_args().shapes
    network = Dinov2("dinov2_small", 2, IMAGE_SIZE).eval()
    per_image = seconds_per_image(network)
    print("| Classes | Images of each | Features | Head | Ratio | Held-out accuracy |")
    print("|---|---|---|---|---|---|")
    for shape in shapes:
        classes, each = map(int, shape.split("x"))
        features = per_image * classes * each
        head, scores = measure(network, classes, each)
        print(
            f"| {classes:,} | {each} | {features:,.0f} s | {head:,.0f} s | {head / features:.2f} "
            f"| {scores['accuracy']:.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()

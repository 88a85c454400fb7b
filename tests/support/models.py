"""Model folders with untrained weights."""

from dataclasses import replace

import numpy as np
import torch

from pixkiln.model_zoo.atomic import write_json
from pixkiln.model_zoo.card import (
    CARD_FILE,
    CASCADE_FILE,
    Calibration,
    Cascade,
    ModelCard,
    Preprocessing,
    pack_seen,
    read_card,
)
from pixkiln.model_zoo.model.engine import Engine
from pixkiln.model_zoo.model.reference import write_arrays
from pixkiln.model_zoo.model.weights import write_model
from pixkiln.model_zoo.networks.build import build_network


def make_model(folder, classes=("a", "b", "c"), network="simple_cnn", size=16, seen=(), **options):
    """`options` are more fields of `Preprocessing`."""
    torch.manual_seed(0)
    preprocessing = Preprocessing(size=size, **options)
    card = ModelCard(network=network, classes=classes, preprocessing=preprocessing)
    write_model(folder, card, build_network(card).state_dict(), pack_seen(seen))
    return folder


def make_cascade(folder):
    """The model, and pixels. Its first stage knows only the dark half of them, as the class `a`."""
    make_model(folder, network="dinov2_small", size=56)
    pixels = np.random.default_rng(0).integers(0, 40, (6, 56, 56, 3), np.uint8)
    pixels[::2, ..., 0] += 200
    add_cascade(folder, pixels[1::2], min_similarity=0.95)
    return folder, pixels


def add_cascade(folder, known_pixels, min_similarity):
    """The first stage says `a`, the first of three classes, to all that is like `known_pixels`."""
    features = Engine(folder, "cpu").small_features(known_pixels, 28)
    arrays = {
        "weight": np.zeros((3, features.shape[1])),
        "bias": np.array([5.0, 0, 0]),
        "reference": torch.nn.functional.normalize(features[:, :768]).numpy(),
    }
    cascade = Cascade(
        size=28,
        min_confidence=0.9,
        min_similarity=min_similarity,
        logit_scale=1,
        early_share=0.5,
        relative_cost=0.75,
        sha256=write_arrays(folder / CASCADE_FILE, arrays),
    )
    calibration = Calibration(
        temperature=1,
        target_accuracy=0.95,
        accept_threshold=0.98,
        held_out_count=6,
        cascade=cascade,
    )
    write_json(folder / CARD_FILE, replace(read_card(folder), calibration=calibration).to_json())

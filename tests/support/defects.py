"""Plates with and without a stain, and a small backbone that can tell them apart."""

import numpy as np
import torch
from PIL import Image

from pixkiln.model_zoo.networks.dinov2 import Dinov2
from tests.support.constants import set_constants
from tests.support.images import encode

SIDE = 56
STAINED_PATCH = (1, 2)


def plate(seed, *, stained=False, colour=(150, 110, 90)):
    pixels = np.random.default_rng([seed, stained]).normal(colour, 12, (SIDE, SIDE, 3))
    if stained:
        top, left = (14 * place for place in STAINED_PATCH)
        pixels[top : top + 14, left : left + 14] = (20, 240, 250)
    return pixels.clip(0, 255).astype(np.uint8)


def plates(folder, count, first=0, **options):
    """File contents by name."""
    return {
        f"{folder}/{seed}.png": encode(Image.fromarray(plate(seed, **options)))
        for seed in range(first, first + count)
    }


def small_backbone(monkeypatch, path):
    """Give DINOv2 one block. Returns the parameters of train that start from random weights."""
    set_constants(monkeypatch, dinov2_depth=1, detector_blocks=(1,))
    torch.manual_seed(0)
    torch.save(Dinov2("dinov2_small", 2, SIDE).state_dict(), path)
    return {"model": "dinov2_small", "weights": str(path), "image_size": SIDE}

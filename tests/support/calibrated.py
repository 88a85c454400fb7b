"""A finished job whose model tells colours apart, made without training."""

import io
from dataclasses import replace

import numpy as np
import torch
from PIL import Image

from pixkiln.model_zoo.card import ModelCard, Preprocessing, pack_seen
from pixkiln.model_zoo.model.weights import write_model
from pixkiln.model_zoo.networks.custom import code_digest, trust
from pixkiln.tasks.data.prepared import build_dataset, split_digests
from tests.support.data import look
from tests.support.images import write

CLASSES = ("blue", "green", "red")
NETWORK = """
from torch import nn

def build(classes, image_size):
    return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, classes))
"""


def swatch(seed, *colours):
    """A PNG file in which the channels of these colours are bright."""
    levels = [215 if name in colours else 40 for name in ("red", "green", "blue")]
    noise = np.random.default_rng(seed).integers(-40, 40, (4, 4, 3))
    png = io.BytesIO()
    Image.fromarray((levels + noise).astype(np.uint8)).resize((16, 16)).save(png, "PNG")
    return png.getvalue()


def tinted(seed, red):
    """A PNG file that is half green, and as red as asked."""
    noise = np.random.default_rng(seed).integers(-15, 15, (4, 4, 3))
    png = io.BytesIO()
    pixels = (np.array([red, 128, 20]) + noise).astype(np.uint8)
    Image.fromarray(pixels).resize((16, 16)).save(png, "PNG")
    return png.getvalue()


def tinted_files():
    """Each split has 40 images of each class. Some red ones look green, and the other way round."""
    rng = np.random.default_rng(0)
    files = {}
    for number in range(120):
        split = ("train", "val", "test")[number % 3]
        files[f"{split}/red/{number}.png"] = tinted(number, 85 + number)
        files[f"{split}/green/{number}.png"] = tinted(1000 + number, rng.integers(20, 130))
        files[f"{split}/blue/{number}.png"] = swatch(number, "blue")
    return files


def stranger():
    """Half red and half cyan, unlike any swatch."""
    image = Image.new("RGB", (16, 16), "red")
    image.paste("cyan", (0, 0, 8, 16))
    png = io.BytesIO()
    image.save(png, "PNG")
    return png.getvalue()


def swatch_dataset(folder, label_sets=(("blue",), ("green",), ("red",)), each=150):
    files = {}
    for number, labels in enumerate(label_sets * each):
        files |= {f"{label}/{number}.png": swatch(number, *labels) for label in labels}
    multi_label = any(len(labels) > 1 for labels in label_sets)
    return build_dataset(look(write(folder, files), multi_label=multi_label))


def finished_job(folder, data, *, name="model", views="plain", **fields):
    """Write `folder/name`. Each logit is its colour's brightness. `fields` go into the card."""
    trust([code_digest(NETWORK)])
    card = ModelCard(
        network="colours",
        code=NETWORK,
        classes=CLASSES,
        multi_label=data.multi_label,
        preprocessing=Preprocessing(size=16, views=views),
    )
    weights = {
        "2.weight": torch.eye(3).flip(0).repeat_interleave(4, 1) / 4,
        "2.bias": torch.zeros(3),
    }
    seen = pack_seen(split_digests(data, "train", "val"))
    write_model(folder / name, replace(card, **fields), weights, seen)
    return folder

"""A probe on a DINOv2 of one block, with the held-out logits that its job would have left."""

import io
from dataclasses import replace

import numpy as np
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

from pixkiln.model_zoo.card import ModelCard, pack_seen
from pixkiln.model_zoo.job import HELD_OUT_FILE
from pixkiln.model_zoo.model.end_to_end import Normalize
from pixkiln.model_zoo.model.weights import write_model
from pixkiln.model_zoo.networks.build import build_network
from pixkiln.tasks.config.settings import Limits
from pixkiln.tasks.data import prepared
from tests.support.data import look
from tests.support.images import write

SIZE = 168
CLASSES = ("blue", "columns", "red", "rows")


def picture(seed, name):
    """Columns and rows are one pixel wide, so a small copy of the image loses them."""
    noise = np.random.default_rng(seed).integers(90, 160, (6, 6, 3), np.uint8)
    pixels = np.asarray(Image.fromarray(noise).resize((SIZE, SIZE))).astype(int)
    stripes = np.resize([-70, 70], SIZE)
    changes = {"blue": [-60, 0, 60], "red": [60, 0, -60], "green": [-90, 90, -90]}
    pixels += (changes | {"columns": stripes[:, None], "rows": stripes[:, None, None]})[name]
    png = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(png, "PNG", compress_level=1)
    return png.getvalue()


def finished_probe(folder, classes, images=360):
    """Returns the dataset. The job is `folder`."""
    names = [classes[number % len(classes)] for number in range(images + 40)]
    files = {
        f"{'test' if number >= images else 'train'}/{name}/{number}.png": picture(number, name)
        for number, name in enumerate(names)
    }
    data = prepared.build_dataset(look(write(folder / "images", files)))
    data = prepared.resized(data, SIZE, Limits())
    card = ModelCard(network="dinov2_small", classes=classes, preprocessing=data.preprocessing)
    torch.manual_seed(0)
    network = build_network(card).eval()
    packed = prepared.split_images(data, "train", "val")
    pixels = torch.from_numpy(packed.take(np.arange(len(packed))))
    with torch.no_grad():
        parts = Normalize(card.preprocessing)(pixels).split(32)
        features = torch.cat([network.features(part) for part in parts]).numpy()
    regression = LogisticRegression(C=0.1)
    logits = cross_val_predict(
        regression, features, packed.labels, cv=2, method="decision_function"
    )
    regression.fit(features, packed.labels)
    weight, bias = regression.coef_, regression.intercept_
    if len(classes) == 2:
        logits = np.stack([0 * logits, logits], 1)
        weight, bias = np.concatenate([0 * weight, weight]), np.concatenate([0 * bias, bias])
    network.head.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    seen = pack_seen(prepared.split_digests(data, "train", "val"))
    card = replace(card, provenance={"recipe": {"probe": True}})
    write_model(folder / "model", card, network.state_dict(), seen)
    numbers = np.arange(len(features))
    np.savez(
        folder / HELD_OUT_FILE,
        logits=logits,
        labels=packed.labels,
        images=numbers,
        folds=numbers % 5,
        embeddings=features[:, : network.embedding_width],
        groups=numbers,
    )
    return data

"""Model folders with untrained weights."""

import torch

from pixkiln.model_zoo._card import ModelCard, Preprocessing, pack_seen
from pixkiln.model_zoo._networks.build import build_network
from pixkiln.model_zoo._weights import write_model


def make_model(folder, classes=("a", "b", "c"), network="simple_cnn", size=16, seen=(), **steps):
    torch.manual_seed(0)
    card = ModelCard(
        network=network, classes=classes, preprocessing=Preprocessing(size=size, **steps)
    )
    write_model(folder, card, build_network(card).state_dict(), pack_seen(seen))
    return folder

"""Model folders with untrained weights."""

import torch

from pixkiln.model_zoo.card import ModelCard, Preprocessing, pack_seen
from pixkiln.model_zoo.model.weights import write_model
from pixkiln.model_zoo.networks.build import build_network


def make_model(folder, classes=("a", "b", "c"), network="simple_cnn", size=16, seen=(), **options):
    """`options` are more fields of `Preprocessing`."""
    torch.manual_seed(0)
    preprocessing = Preprocessing(size=size, **options)
    card = ModelCard(network=network, classes=classes, preprocessing=preprocessing)
    write_model(folder, card, build_network(card).state_dict(), pack_seen(seen))
    return folder

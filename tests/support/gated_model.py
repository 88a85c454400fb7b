"""A model that a test can hold up at chosen images, to interrupt a prediction at a known point."""

from torch import nn

from pixkiln.model_zoo.card import ModelCard, Preprocessing, pack_seen
from pixkiln.model_zoo.model.weights import write_model
from tests.support.images import picture

_NETWORK = """
import socket
import time
from pathlib import Path

from torch import nn


class Gated(nn.Linear):
    def forward(self, images):
        colours = images.mean((2, 3))
        for channel in set(colours.argmax(1).tolist()):
            gate = Path({gates!r}, ("red", "green", "blue")[channel])
            while not gate.exists():
                gate.with_name("waiting." + socket.gethostname()).touch()
                time.sleep(0.1)
        return super().forward(colours)


def build(classes, image_size):
    return Gated(3, classes)
"""


class GatedModel:
    """It scores red images at once. A green or a blue one waits until that colour is released."""

    def __init__(self, folder):
        self.folder = folder / "model"
        self._gates = folder / "gates"
        self._gates.mkdir(parents=True)
        self.release("red")

        code = _NETWORK.format(gates=str(self._gates))
        (folder / "gated.py").write_text(code)
        self.settings = f'[networks]\ngated = "{folder}/gated.py"\n'
        # At this size, a batch has about 50 images.
        preprocessing = Preprocessing(size=96)
        card = ModelCard(
            network="gated", code=code, classes=("a", "b"), preprocessing=preprocessing
        )
        write_model(self.folder, card, nn.Linear(3, 2).state_dict(), pack_seen(()))

    def release(self, colour):
        (self._gates / colour).touch()

    def waiting_hosts(self):
        """The names of the hosts on which it has waited."""
        return {path.name.removeprefix("waiting.") for path in self._gates.glob("waiting.*")}


def numbered_images(count, colours):
    """Files that sort by their numbers. They are red, unless `colours` has their number."""
    return {f"in/{n:04}.png": picture(n, colours.get(n, "red")) for n in range(count)}

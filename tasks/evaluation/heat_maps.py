"""Heat maps: where in an image the evidence for a class lies. This module imports torch.

The map is a layer's activations times their gradients, summed over the channels (HiResCAM, Draelos
and Carin, arXiv 2011.08891). The activations count from their mean over the image, so the map shows
what sets a place apart. The layers are found by their outputs, so any network can be explained.
A defect detector's map is its patches' distances from those of good images.
"""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.model_zoo.model.end_to_end import EndToEndModel
from pixkiln.model_zoo.model.labels import label_kind
from pixkiln.model_zoo.networks.detector import Detector

_MIN_FEATURE_MAP_SIDE = 7
"""A later layer knows more about the class, but below this it cannot say where."""
_MIN_TOKEN_GRID_SIDE = 3
_MAX_EXTRA_TOKENS = 8
"""A transformer's class, distillation and register tokens, which come before the patches."""
_MAX_TOKEN_LAYERS = 14
"""A class token gathers its evidence over many blocks. The last six or so give the sharpest map."""
_MAX_OPACITY = 0.65
_HEAT_STOPS = (0, 0.35, 0.65, 1)
_HEAT_COLOURS = np.array([(0, 60, 255), (0, 230, 230), (255, 235, 0), (255, 0, 0)])


class Explanation(NamedTuple):
    label: str
    heat: NDArray[np.float32]
    """A small square grid over the whole image, from 0 to 1."""


class Explainer:
    """Explains one image at a time."""

    def __init__(self, folder: Path, device: str = "cpu") -> None:
        self._device = torch.device(device)
        self._model = EndToEndModel(folder).requires_grad_(False).to(self._device)
        self.card = self._model.card

    def explain(
        self, pixels: NDArray[np.uint8], label: str | None = None, against: bool = False
    ) -> Explanation:
        """What speaks for `label`, or `against` it. By default it is the predicted label."""
        images = self._model.normalize(torch.tensor(pixels[None], device=self._device))
        index = self.card.classes.index(label) if label in self.card.classes else None
        card, network = self.card, self._model.network
        has_own_rule = card.recall_targets or card.normal_class or card.cascade
        if index is None and (has_own_rule or card.preprocessing.views != "plain"):
            index = int(self._model.outputs(self._model.score(images)).label)
        if isinstance(network, Detector) and index is not None:
            return Explanation(card.classes[index], network.heat(images).cpu().numpy())
        try:
            logits, layers = self._run(images.requires_grad_())
            if index is None:
                index = int(logits.argmax())
            score = label_kind(self.card).evidence(logits, index)
            heat = _heat(-score if against else score, layers)
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise PixkilnError(f"{self.card.network} gives no gradients: {reason}") from None
        return Explanation(self.card.classes[index], heat.cpu().numpy())

    @torch.enable_grad()
    def _run(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The logits, and the activations to explain them by."""
        tokens: list[Tensor] = []
        feature_maps = [images]

        def record(layer: nn.Module, _inputs: object, output: object) -> None:
            if not isinstance(output, Tensor) or not output.requires_grad or output.ndim < 3:
                return
            side = _grid_side(output) if len(output) == 1 else 0
            if output.ndim == 4 and side >= _MIN_FEATURE_MAP_SIDE:
                feature_maps.append(output)
            if (
                output.ndim == 3
                and side >= _MIN_TOKEN_GRID_SIDE
                and isinstance(layer, nn.LayerNorm)
            ):
                tokens.append(output)

        network = self._model.network
        hooks = [layer.register_forward_hook(record) for layer in network.modules()]
        try:
            logits = network(images)[0]
        finally:
            for hook in hooks:
                hook.remove()
        return logits, tokens[-_MAX_TOKEN_LAYERS:] or feature_maps[-1:]


def _heat(score: Tensor, layers: list[Tensor]) -> Tensor:
    gradients = torch.autograd.grad(score, layers, materialize_grads=True)
    side = max(map(_grid_side, layers))
    heat = score.new_zeros(side, side)
    for activations, gradient in zip(layers, gradients, strict=True):
        grid = _as_grid(activations.detach())
        evidence = (_as_grid(gradient) * (grid - grid.mean((0, 1)))).sum(2)
        # Each layer adds only what speaks for the class, or the layers would cancel each other.
        positive = evidence.nan_to_num().clamp(min=0)
        heat += functional.interpolate(positive[None, None], side, mode="bilinear")[0, 0]
    return heat / heat.max().clamp(min=1e-30)


def _grid_side(activations: Tensor) -> int:
    """0 if the activations do not lie on a square grid."""
    shape = activations.shape
    if len(shape) == 3:
        side = math.isqrt(shape[1])
        return side if shape[1] - side**2 <= _MAX_EXTRA_TOKENS else 0
    return shape[2] if len(shape) == 4 and shape[2] in (shape[1], shape[3]) else 0


def _as_grid(activations: Tensor) -> Tensor:
    """Height x width x channels, from tokens, or from a feature map in either layout."""
    side = _grid_side(activations)
    if activations.ndim == 3:
        return activations[0, -(side**2) :].reshape(side, side, -1)
    is_channels_first = activations.shape[3] == side
    return activations[0].permute(1, 2, 0) if is_channels_first else activations[0]


def overlay(image: Image.Image, heat: NDArray[np.float32]) -> Image.Image:
    """The image in grey, so that none of its own colours looks like heat, under the map."""
    resized = Image.fromarray(heat).resize(image.size, Image.Resampling.BICUBIC)
    levels = np.asarray(resized).clip(0, 1)
    channels = [np.interp(levels, _HEAT_STOPS, values) for values in _HEAT_COLOURS.T]
    colours = Image.fromarray(np.stack(channels, axis=2).astype(np.uint8))
    opacity = Image.fromarray((255 * _MAX_OPACITY * np.sqrt(levels)).astype(np.uint8))
    return Image.composite(colours, image.convert("L").convert("RGB"), opacity)

"""Augmentation of whole batches on the device. Each image's change comes from its own draws."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .._recipes import Recipe
from .order import AREA, ASPECT, BRIGHTNESS, CONTRAST, DOWN, MIRROR, RIGHT


def augment(pixels: Tensor, draws: Tensor, recipe: Recipe) -> Tensor:
    """N x H x W x 3 in and out, with values from 0 to 255."""
    if recipe.mirror != "never":
        pixels = _mirror(pixels, draws[:, MIRROR] >= 0.5)
    if recipe.crop_area < 1:
        pixels = _crop(pixels, draws, recipe.crop_area)
    elif recipe.shift:
        pixels = _shift(pixels, draws, recipe.shift, recipe.shift_fill == "black")
    if recipe.jitter:
        factors = 1 + recipe.jitter * (2 * draws[:, :, None, None, None] - 1)
        lit = pixels * factors[:, BRIGHTNESS]
        grey = lit.mean((1, 2, 3), keepdim=True)
        pixels = torch.lerp(grey, lit, factors[:, CONTRAST]).clamp(0, 255)
    return pixels


def _mirror(pixels: Tensor, chosen: Tensor) -> Tensor:
    if pixels.device.type != "cpu":
        return torch.where(chosen.view(-1, 1, 1, 1), pixels.flip(2), pixels)
    # On a CPU, only the chosen are touched, and each pixel moves as one item of three bytes.
    mirrored = pixels.clone(memory_format=torch.contiguous_format)
    items, which = mirrored.numpy().view("V3")[..., 0], chosen.numpy()
    items[which] = items[which, :, ::-1]
    return mirrored


def _shift(pixels: Tensor, draws: Tensor, most: int, black: bool) -> Tensor:
    count, size = pixels.shape[:2]
    if black:
        padded = functional.pad(pixels, (0, 0, most, most, most, most))
    else:
        edge = torch.arange(-most, size + most, device=pixels.device).abs()
        edge = size - 1 - (size - 1 - edge).abs()
        padded = pixels.index_select(1, edge).index_select(2, edge)
    down, right = (draws[:, DOWN : RIGHT + 1] * (2 * most + 1)).long().clamp(max=2 * most).unbind(1)
    windows = padded.flatten(2).unfold(1, size, 1).unfold(2, 3 * size, 3)
    return windows[torch.arange(count, device=pixels.device), down, right].view_as(pixels)


def _crop(pixels: Tensor, draws: Tensor, least_area: float) -> Tensor:
    side = (least_area + (1 - least_area) * draws[:, AREA]).sqrt()
    stretch = (4 / 3) ** (draws[:, ASPECT] - 0.5)
    width, height = (side * stretch).clamp(max=1), (side / stretch).clamp(max=1)
    if pixels.device.type == "cpu":
        return _crop_each(pixels, torch.stack([height, width], 1), draws[:, DOWN : RIGHT + 1])
    left, top = (1 - width) * (2 * draws[:, RIGHT] - 1), (1 - height) * (2 * draws[:, DOWN] - 1)
    zero = torch.zeros_like(side)
    affine = torch.stack([width, zero, left, zero, height, top], 1).view(-1, 2, 3)
    images = pixels.permute(0, 3, 1, 2).float()
    grid = functional.affine_grid(affine, list(images.shape), align_corners=False)
    cropped = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    return cropped.permute(0, 2, 3, 1).contiguous()


def _crop_each(pixels: Tensor, shares: Tensor, places: Tensor) -> Tensor:
    """A CPU resizes bytes, image by image, much sooner than it samples a grid of floats."""
    size, cropped = pixels.shape[1], torch.empty_like(pixels)
    sides = (shares * size).round().clamp(min=1)
    boxes = torch.cat([(size - sides + 1) * places, sides], 1).long().tolist()
    for number, (top, left, height, width) in enumerate(boxes):
        part = pixels[number, top : top + height, left : left + width].contiguous()
        resized = functional.interpolate(part[None].permute(0, 3, 1, 2), size, mode="bilinear")
        cropped[number] = resized[0].permute(1, 2, 0)
    return cropped


def mix(images: Tensor, seed: int, step: int) -> tuple[Tensor, float]:
    """Blend each image with the one before it. Returns the share that is still its own."""
    random = np.random.default_rng([seed, 3, step])
    others = images.roll(1, 0)
    if step % 2:
        own = float(random.beta(0.2, 0.2))
        return torch.lerp(others, images, own), own
    size = images.shape[-1]
    side = round(size * math.sqrt(random.uniform(0, 0.5)))
    top, left = random.integers(size - side + 1, size=2)
    patch = (..., slice(top, top + side), slice(left, left + side))
    mixed = images.clone()
    mixed[patch] = others[patch]
    return mixed, 1 - (side / size) ** 2

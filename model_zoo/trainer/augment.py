"""Data augmentation of whole batches, on the training device.

The sampler draws each image's random numbers, so an image's augmentation does not depend on which
rank or micro-batch it is in.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..recipes import Recipe
from .sampler import MIX_STREAM, Draw

_MAX_ASPECT_RATIO = 4 / 3
_MIXUP_ALPHA = 0.2
_MAX_CUTMIX_AREA = 0.5


def augment(pixels: Tensor, draws: Tensor, recipe: Recipe) -> Tensor:
    """Both `pixels` and the result are N x H x W x 3, with values from 0 to 255."""
    if recipe.mirror != "never":
        pixels = _horizontal_flip(pixels, is_flipped(draws))
    if recipe.crop_area < 1:
        pixels = _random_resized_crop(pixels, draws, recipe.crop_area)
    elif recipe.shift:
        pixels = _random_shift(pixels, draws, recipe.shift, recipe.shift_fill)
    if recipe.rotation:
        pixels = _random_rotation(pixels, draws, recipe.rotation)
    if recipe.jitter:
        pixels = _color_jitter(pixels, draws, recipe.jitter)
    return pixels


def is_flipped(draws: Tensor) -> Tensor:
    """For each image, whether it is to be flipped horizontally."""
    return draws[:, Draw.FLIP] >= 0.5


def mixup_or_cutmix(images: Tensor, seed: int, step: int) -> tuple[Tensor, float]:
    """Mix each N x 3 x H x W image with the one before it: Mixup at odd steps, else CutMix.

    Return the mixed images, and the weight of each image's own label.
    """
    rng = np.random.default_rng([seed, MIX_STREAM, step])
    others = images.roll(1, 0)
    if step % 2:
        weight = float(rng.beta(_MIXUP_ALPHA, _MIXUP_ALPHA))
        return torch.lerp(others, images, weight), weight
    size = images.shape[-1]
    patch_size = round(size * math.sqrt(rng.uniform(0, _MAX_CUTMIX_AREA)))
    top, left = rng.integers(size - patch_size + 1, size=2)
    patch = (..., slice(top, top + patch_size), slice(left, left + patch_size))
    mixed = images.clone()
    mixed[patch] = others[patch]
    return mixed, 1 - (patch_size / size) ** 2


def _position_draws(draws: Tensor) -> Tensor:
    """N x 2: the draws for the top edge and the left edge."""
    return draws[:, Draw.TOP : Draw.LEFT + 1]


def _horizontal_flip(pixels: Tensor, mask: Tensor) -> Tensor:
    if pixels.device.type != "cpu":
        return torch.where(mask.view(-1, 1, 1, 1), pixels.flip(2), pixels)
    # On a CPU it is faster to flip only the selected images, and to move each pixel as one item of
    # three bytes. `items` shares its memory with `flipped`.
    flipped = pixels.clone(memory_format=torch.contiguous_format)
    items = flipped.numpy().view("V3")[..., 0]
    selected = mask.numpy()
    items[selected] = items[selected, :, ::-1]
    return flipped


def _random_shift(pixels: Tensor, draws: Tensor, max_shift: int, fill: str) -> Tensor:
    """Pad each image, and crop it back to its size at a random position."""
    count, size = pixels.shape[:2]
    if fill == "black":
        padded = functional.pad(pixels, (0, 0, max_shift, max_shift, max_shift, max_shift))
    else:
        padded = _reflection_pad(pixels, max_shift)
    num_offsets = 2 * max_shift + 1
    offsets = (_position_draws(draws) * num_offsets).long().clamp(max=num_offsets - 1)
    top, left = offsets.unbind(1)
    # A view of every possible crop, indexed by image, top and left. A pixel is three values wide.
    crops = padded.flatten(2).unfold(1, size, 1).unfold(2, 3 * size, 3)
    image_indices = torch.arange(count, device=pixels.device)
    return crops[image_indices, top, left].view_as(pixels)


def _reflection_pad(pixels: Tensor, padding: int) -> Tensor:
    last = pixels.shape[1] - 1
    indices = torch.arange(-padding, last + 1 + padding, device=pixels.device)
    indices = indices.abs()  # Reflect at the first row or column,
    indices = last - (last - indices).abs()  # and at the last.
    return pixels.index_select(1, indices).index_select(2, indices)


def _random_resized_crop(pixels: Tensor, draws: Tensor, min_area: float) -> Tensor:
    # All of these lengths are fractions of the image's side.
    area = min_area + (1 - min_area) * draws[:, Draw.AREA]
    side = area.sqrt()
    root_aspect_ratio = _MAX_ASPECT_RATIO ** (draws[:, Draw.ASPECT] - 0.5)
    width = (side * root_aspect_ratio).clamp(max=1)
    height = (side / root_aspect_ratio).clamp(max=1)
    if pixels.device.type == "cpu":
        return _crop_on_cpu(pixels, draws, height, width)
    return _crop_on_gpu(pixels, draws, height, width)


def _crop_on_gpu(pixels: Tensor, draws: Tensor, height: Tensor, width: Tensor) -> Tensor:
    # The coordinates of `affine_grid` run from -1 to 1.
    center_x = (1 - width) * (2 * draws[:, Draw.LEFT] - 1)
    center_y = (1 - height) * (2 * draws[:, Draw.TOP] - 1)
    zero = torch.zeros_like(width)
    return _warp(pixels, [width, zero, center_x, zero, height, center_y], "border")


def _random_rotation(pixels: Tensor, draws: Tensor, max_degrees: float) -> Tensor:
    angle = math.radians(max_degrees) * (2 * draws[:, Draw.ANGLE] - 1)
    cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
    return _warp(pixels, [cos, -sin, zero, sin, cos, zero], "reflection")


def _warp(pixels: Tensor, affine: list[Tensor], padding: str) -> Tensor:
    """`affine` has the six entries of each image's matrix, row by row."""
    images = pixels.permute(0, 3, 1, 2).float()
    matrices = torch.stack(affine, 1).view(-1, 2, 3)
    grid = functional.affine_grid(matrices, list(images.shape), align_corners=False)
    warped = functional.grid_sample(images, grid, padding_mode=padding, align_corners=False)
    return warped.permute(0, 2, 3, 1).contiguous()


def _crop_on_cpu(pixels: Tensor, draws: Tensor, height: Tensor, width: Tensor) -> Tensor:
    """A CPU resizes bytes, one image at a time, much faster than it samples a grid of floats."""
    size = pixels.shape[1]
    box_sizes = (torch.stack([height, width], 1) * size).round().clamp(min=1)
    box_corners = (size - box_sizes + 1) * _position_draws(draws)
    boxes = torch.cat([box_corners, box_sizes], 1).long().tolist()
    cropped = torch.empty_like(pixels)
    for index, (top, left, box_height, box_width) in enumerate(boxes):
        crop = pixels[index, top : top + box_height, left : left + box_width].contiguous()
        resized = functional.interpolate(crop[None].permute(0, 3, 1, 2), size, mode="bilinear")
        cropped[index] = resized[0].permute(1, 2, 0)
    return cropped


def _color_jitter(pixels: Tensor, draws: Tensor, strength: float) -> Tensor:
    """Scale the brightness and the contrast by factors within `strength` of one."""
    factors = 1 + strength * (2 * draws[:, :, None, None, None] - 1)
    brightened = pixels * factors[:, Draw.BRIGHTNESS]
    mean = brightened.mean((1, 2, 3), keepdim=True)
    return torch.lerp(mean, brightened, factors[:, Draw.CONTRAST]).clamp(0, 255)

"""Images that are given as a NumPy array or a tensor."""

from collections.abc import Iterator
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from ..card import ValueRange
from ..errors import ImageError
from .samples import Samples

Array = NDArray[Any] | Tensor

_CHANNEL_COUNTS = (1, 3, 4)
_ROUNDING_ERROR = 1e-3


def holds_pixels(value: object) -> TypeGuard[Array]:
    """An array may also hold paths, as a column of a pandas table does."""
    is_numeric_array = isinstance(value, np.ndarray) and value.dtype.kind not in "OSTU"
    return is_numeric_array or isinstance(value, Tensor)


def images_in(array: Array, value_range: ValueRange | None) -> Iterator[Image.Image]:
    """The array's image, or each image of its batch. `value_range` is the model's."""
    for values in _as_batch(array):
        yield _as_image(values, value_range)


def _as_batch(array: Array) -> NDArray[Any]:
    """Images x height x width x channels."""
    values = _as_numpy(array)
    shape = " x ".join(map(str, values.shape)) or "()"
    if values.dtype.kind not in "uif":
        raise ImageError(f"an array of {values.dtype} is not an image")
    if values.ndim not in (2, 3, 4):
        raise ImageError(f"an array of shape {shape} is neither an image nor a batch of images")
    if values.ndim == 2:
        batch = values[None, :, :, None]
    else:
        batch = values if values.ndim == 4 else values[None]
        may_be_first = batch.shape[1] in _CHANNEL_COUNTS
        may_be_last = batch.shape[3] in _CHANNEL_COUNTS
        if not (may_be_first or may_be_last):
            raise ImageError(
                f"an array of shape {shape} has no first or last axis of 1, 3 or 4 channels"
            )
        # If either could be meant, each library's own habit decides.
        if may_be_first and (isinstance(array, Tensor) or not may_be_last):
            batch = batch.transpose(0, 2, 3, 1)
    if 0 in batch.shape[1:]:
        raise ImageError(f"an array of shape {shape} has no pixels")
    return batch


def _as_numpy(array: Array) -> NDArray[Any]:
    if not isinstance(array, Tensor):
        return array
    is_half = array.is_floating_point() and array.element_size() < 4  # NumPy lacks bfloat16.
    return (array.float() if is_half else array).numpy(force=True)


def _as_image(values: NDArray[Any], value_range: ValueRange | None) -> Image.Image:
    """Values mean what they would in a file of that depth. Any other integers are 0 to 255."""
    if values.dtype == np.uint8:
        return Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
    is_16_bits = values.dtype.kind == "u" and values.dtype.itemsize == 2
    if not value_range and not is_16_bits:
        values = _within_full_scale(values)
    alpha = values[..., 3] if values.shape[2] == 4 else None
    bits = 16 if is_16_bits or value_range else 8
    return Samples(values[..., :3], alpha, bits=bits).to_image(value_range)


def _within_full_scale(values: NDArray[Any]) -> NDArray[Any]:
    full_scale = 1 if values.dtype.kind == "f" else 255
    low, high = values.min(), values.max()
    if not -_ROUNDING_ERROR <= low <= high <= full_scale + _ROUNDING_ERROR:
        raise ImageError(
            f"the values are {low:g} to {high:g}, but those of {values.dtype} must be 0 to "
            f"{full_scale}. Give the pixels as they are: the model normalizes them itself"
        )
    return values.clip(0, 1) if values.dtype.kind == "f" else values.astype(np.uint8)

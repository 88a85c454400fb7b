"""Images with more than 8 bits a sample, and how a value range turns them into 8 bits."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..card import ValueRange
from ..errors import ImageError

_ROWS_PER_BLOCK = 256
_TAIL_PERCENT = 1
_MAX_SAMPLES_FOR_PERCENTILES = 2**16
_LARGEST_MEASUREMENT = 1e30
"""Satellite products mark missing data with the largest or the smallest float."""


class Spread(NamedTuple):
    """The values in one image. `low` and `high` leave out the darkest and the brightest 1%."""

    minimum: float
    low: float
    high: float
    maximum: float


@dataclass(frozen=True)
class Samples:
    """An image's values at the depth at which its file stores them."""

    colour: NDArray[Any]
    """Height x width x 1 or 3. A higher value is brighter."""
    alpha: NDArray[Any] | None = None
    is_premultiplied: bool = False
    bits: int = 16
    """The bits of an integer sample that count when there is no value range."""
    no_data: float | None = None
    """The value that marks a missing measurement. Like NaN, it becomes black."""

    def to_image(self, value_range: ValueRange | None) -> Image.Image:
        """An 8-bit image. Without a range, floats span 0 to 1 and integers keep their high byte."""
        starts = range(0, len(self.colour), _ROWS_PER_BLOCK)  # Blocks keep the floats' memory low.
        blocks = (self.colour[start : start + _ROWS_PER_BLOCK] for start in starts)
        pixels = np.concatenate([self._to_bytes(block, value_range) for block in blocks])
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        if self.alpha is None:
            return image
        alpha = Image.fromarray(_scale(self.alpha, (0, self._full_scale)))
        mode = "RGBa" if self.is_premultiplied else "RGBA"
        return Image.merge(mode, (*image.convert("RGB").split(), alpha)).convert("RGBA")

    def spread(self) -> Spread | None:
        """None if no sample is a visible measurement."""
        is_counted = self._is_measured(self.colour)
        if self.alpha is not None:
            is_counted &= self.alpha[..., None] > 0
        values = self.colour.ravel() if is_counted.all() else self.colour[is_counted]
        if not values.size:
            return None
        some = values
        if values.size > _MAX_SAMPLES_FOR_PERCENTILES:
            # A regular stride could fall on one column, or on one colour.
            rng = np.random.default_rng(0)
            some = values[rng.integers(values.size, size=_MAX_SAMPLES_FOR_PERCENTILES)]
        low, high = np.percentile(some, [_TAIL_PERCENT, 100 - _TAIL_PERCENT], method="nearest")
        return Spread(float(values.min()), float(low), float(high), float(values.max()))

    @property
    def _is_float(self) -> bool:
        return self.colour.dtype.kind == "f"

    @property
    def _full_scale(self) -> int:
        return 1 if self._is_float else int(2**self.bits - 1)

    def _is_measured(self, values: NDArray[Any]) -> NDArray[np.bool_]:
        is_measured = np.ones(values.shape, bool)
        if self._is_float:
            is_measured &= np.abs(values) < np.float64(_LARGEST_MEASUREMENT)  # False for NaN.
        if self.no_data is not None:
            is_measured &= values != self.no_data
        return is_measured

    def _to_bytes(self, values: NDArray[Any], value_range: ValueRange | None) -> NDArray[np.uint8]:
        is_measured = self._is_measured(values)
        if value_range:
            pixels = _scale(values, value_range)
            pixels[~is_measured] = 0
            return pixels
        values = np.where(is_measured, values, 0)
        if values.min() < 0 or values.max() > self._full_scale:
            raise no_meaning_error(self._full_scale)
        if self._is_float:
            return _scale(values, (0, 1))
        return np.asarray(values >> (self.bits - 8), np.uint8)


def no_meaning_error(full_scale: int) -> ImageError:
    return ImageError(
        f"samples outside 0 to {full_scale} have no 8-bit meaning without a value range"
    )


def _scale(values: NDArray[Any], value_range: ValueRange) -> NDArray[np.uint8]:
    """Map the range to 0 to 255, and clip what lies outside it."""
    low, high = value_range
    clipped = np.fmin(np.fmax(values, low, dtype=np.float64), high)  # fmax turns NaN into `low`.
    pixels: NDArray[np.uint8] = np.rint((clipped - low) * (255 / (high - low))).astype(np.uint8)
    return pixels

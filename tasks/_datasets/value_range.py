"""The one range of values that a dataset's deep images are scaled by.

Cameras put 10 to 14 bits in 16-bit files, or use floats, so the file's own range would leave the
images nearly black. Scaling each image by itself would hide differences in brightness between them.
"""

import logging
import math
from collections.abc import Mapping, Sequence

import numpy as np

from pixkiln.model_zoo._card import ValueRange
from pixkiln.model_zoo._errors import InputError
from pixkiln.model_zoo._samples import Spread
from pixkiln.tasks._datasets.digest_cache import ImageRecord
from pixkiln.tasks._datasets.manifest import Entry

log = logging.getLogger(__name__)
_OUTLIER_IMAGE_SHARE = 0.01
_MIN_IMAGES_TO_HAVE_OUTLIERS = 20
_FENCE_SPANS = 2
_STEPS_PER_SPAN = 16
_MIN_SHARE_INSIDE_START = 1 / 2
_MIN_SHARE_OF_START = 1 / 8


def choose_value_range(
    images: Sequence[Entry], records: Mapping[bytes, ImageRecord], start: ValueRange | None
) -> ValueRange | None:
    """The range of the training images. `start` is that of the model that training starts from."""
    training = (records.get(entry.digest) for entry in images if entry.split == "train")
    found = find_value_range([record.spread for record in training if record and record.spread])
    if not start or not found:
        return start or found
    if _suits(start, found):
        return start
    log.warning(
        f"The starting model's value range, {format_range(start)}, does not suit these images. "
        f"The new model gets {format_range(found)}."
    )
    return found


def find_value_range(spreads: Sequence[Spread]) -> ValueRange | None:
    """From the lowest to the highest value, without outliers such as hot pixels."""
    if not spreads:
        return None
    values = np.array(spreads)
    outliers = 0
    if len(spreads) >= _MIN_IMAGES_TO_HAVE_OUTLIERS:
        outliers = math.ceil(_OUTLIER_IMAGE_SHARE * len(spreads))
    low = sorted(spread.low for spread in spreads)[outliers]
    high = sorted((spread.high for spread in spreads), reverse=True)[outliers]
    if low < high:  # Otherwise the images are one background value, and only the rest matters.
        fence = _FENCE_SPANS * (high - low)
        values = values[(values >= low - fence) & (values <= high + fence)]
    return _round_outwards(float(values.min()), float(values.max()))


def check_model_has_range(title: str, stored: ValueRange | None, given: ValueRange | None) -> None:
    """A score with another range would not be that of the model's predictions."""
    if given and given != stored:
        own = f"the value range {format_range(stored)}" if stored else "no value range"
        raise InputError(
            f"{title} was trained with {own}, and that cannot be changed. Leave value_range out, "
            f"or train a model with {format_range(given)}."
        )


def format_range(value_range: ValueRange) -> str:
    return " to ".join(f"{value:.10g}" for value in value_range)


def _round_outwards(low: float, high: float) -> ValueRange:
    """A few more images then seldom change the range, which would mean decoding them all again."""
    if low == high:
        return low, low + max(1.0, abs(low))
    step = 2.0 ** math.floor(math.log2(high - low)) / _STEPS_PER_SPAN
    return math.floor(low / step) * step, math.ceil(high / step) * step


def _suits(start: ValueRange, found: ValueRange) -> bool:
    """Whether the starting model's range would show most of these values, with enough contrast."""
    overlap = min(start[1], found[1]) - max(start[0], found[0])
    is_wide_enough = overlap >= _MIN_SHARE_INSIDE_START * (found[1] - found[0])
    return is_wide_enough and overlap >= _MIN_SHARE_OF_START * (start[1] - start[0])

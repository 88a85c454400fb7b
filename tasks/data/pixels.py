"""Decoding a dataset into the pixel cache, with one range of values for its deep images.

Cameras put 10 to 14 bits in 16-bit files, or use floats, so the file's own range would leave the
images nearly black. Scaling each image by itself would hide differences in brightness between them.

The range comes from the training images, and an image's split follows from its digest. So the first
pass reads every file, but only measures the deep ones. The second decodes those. A dataset of 8-bit
images needs only the first.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from pixkiln.model_zoo.card import DECODER_VERSION, Preprocessing, ValueRange
from pixkiln.model_zoo.errors import InputError
from pixkiln.model_zoo.images.decoder import Traits
from pixkiln.model_zoo.images.samples import Spread
from pixkiln.tasks.config.settings import Limits
from pixkiln.tasks.data.digest_cache import ImageRecord
from pixkiln.tasks.data.formats.records import Findings
from pixkiln.tasks.data.manifest import Entry, used
from pixkiln.tasks.data.pixel_cache import PixelCache
from pixkiln.tasks.runtime.text import format_list

_MIN_LEVELS = 4
_MAX_CLIPPED_SHARE = 0.1
_LOSSES = {
    Traits.MORE_PAGES: "have several pages, and only the first is used",
    Traits.UNUSED_BANDS: "have bands that are not used: at most the first three are read",
}

log = logging.getLogger(__name__)
_OUTLIER_IMAGE_SHARE = 0.01
_MIN_IMAGES_TO_HAVE_OUTLIERS = 20
_FENCE_SPANS = 2
_STEPS_PER_SPAN = 16
_MIN_SHARE_INSIDE_START = 1 / 2
_MIN_SHARE_OF_START = 1 / 8


def image_warnings(
    images: Sequence[Entry], records: Mapping[bytes, ImageRecord], value_range: ValueRange | None
) -> list[str]:
    unusual = [(entry, records[entry.digest]) for entry in images if entry.digest in records]
    warnings = []
    for trait, loss in _LOSSES.items():
        names = [entry.file.name for entry, record in unusual if record.traits & trait]
        if names:
            warnings.append(f"{len(names)} TIFF file(s) {loss}: {format_list(names)}.")
    deep = [entry.file.name for entry, record in unusual if record.is_deep]
    if value_range:
        spreads = {entry.file.name: record.spread for entry, record in unusual if record.spread}
        warnings += _range_warnings(spreads, value_range)
    elif deep:
        warnings.append(
            f"{len(deep)} image(s) are deeper than 8 bits, but no value range was set in "
            f"training, so they may be nearly black: {format_list(deep)}."
        )
    return warnings


def _range_warnings(spreads: Mapping[str, Spread], value_range: ValueRange) -> list[str]:
    low, high = value_range
    range_text = f"the value range {format_range(value_range)}"
    remedy = "To choose another range, train with --value-range LOW HIGH."
    blank = [name for name, spread in spreads.items() if _becomes_blank(spread, value_range)]
    if blank:
        return [
            f"{len(blank)} image(s) become nearly blank in {range_text}: {format_list(blank)}. "
            f"{remedy}"
        ]
    clipped = [
        spread for spread in spreads.values() if spread.minimum < low or spread.maximum > high
    ]
    if len(clipped) <= _MAX_CLIPPED_SHARE * len(spreads):
        return []
    extremes = min(spread.minimum for spread in clipped), max(spread.maximum for spread in clipped)
    return [
        f"{len(clipped)} image(s) have values from {format_range(extremes)}. Those outside "
        f"{range_text} become black or white. {remedy}"
    ]


def _becomes_blank(spread: Spread, value_range: ValueRange) -> bool:
    """Whether the file has contrast, of which only a few of the 256 levels are left."""
    low, high = value_range
    darkest, brightest = spread.low, spread.high
    if darkest == brightest:
        darkest, brightest = spread.minimum, spread.maximum
    levels = 255 * (min(brightest, high) - max(darkest, low)) / (high - low)
    return darkest < brightest and levels < _MIN_LEVELS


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


class DatasetPixels:
    """Call `read_files`, assign the splits, and then call `finish`."""

    def __init__(
        self,
        preprocessing: Preprocessing,
        given_range: ValueRange | None,
        limits: Limits,
        *,
        for_trained_model: bool,
    ) -> None:
        """A trained model keeps its `preprocessing`. A new one gets the newest decoder."""
        if not for_trained_model:
            preprocessing = replace(
                preprocessing, decoder_version=DECODER_VERSION, value_range=given_range
            )
        self.preprocessing = preprocessing
        self._is_range_open = not for_trained_model and not given_range
        self._limits = limits
        self.cache = PixelCache(preprocessing, only_measure_deep=self._is_range_open)
        self.decoded = 0

    def read_files(self, images: Sequence[Entry]) -> None:
        """Set each image's digest, or mark it as skipped."""
        self.decoded += self.cache.fill(images, self._limits)

    def finish(self, entries: Sequence[Entry], start_range: ValueRange | None) -> Findings:
        """`start_range` is that of the model that training starts from."""
        has_deep_images = any(record.is_deep for record in self.cache.unusual.values())
        if self._is_range_open:
            value_range = choose_value_range(used(entries), self.cache.unusual, start_range)
            self.preprocessing = replace(self.preprocessing, value_range=value_range)
            if has_deep_images:
                self.cache = PixelCache(self.preprocessing)
                self.read_files(used(entries))

        value_range = self.preprocessing.value_range
        findings = Findings(warnings=image_warnings(used(entries), self.cache.unusual, value_range))
        if value_range and has_deep_images:
            findings.notes.append(
                f"In images deeper than 8 bits, the values {format_range(value_range)} are scaled "
                "to the range from black to white."
            )
        return findings

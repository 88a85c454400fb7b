"""Decoding a dataset into the pixel cache, in two passes if its value range has to be found.

The range comes from the training images, and an image's split follows from its digest. So the first
pass reads every file, but only measures the deep ones. The second decodes those. A dataset of 8-bit
images needs only the first.
"""

from collections.abc import Sequence
from dataclasses import replace

from pixkiln.model_zoo._card import DECODER_VERSION, Preprocessing, ValueRange
from pixkiln.tasks._config.settings import Limits
from pixkiln.tasks._datasets.image_checks import image_warnings
from pixkiln.tasks._datasets.manifest import Entry, used
from pixkiln.tasks._datasets.pixel_cache import PixelCache
from pixkiln.tasks._datasets.sources.records import Findings
from pixkiln.tasks._datasets.value_range import choose_value_range, format_range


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

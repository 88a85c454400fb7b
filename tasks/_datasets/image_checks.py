"""Warnings about images of which decoding loses a part: values, pages or bands."""

from collections.abc import Mapping, Sequence

from pixkiln.model_zoo._card import ValueRange
from pixkiln.model_zoo._images import Traits
from pixkiln.model_zoo._samples import Spread
from pixkiln.tasks._datasets.digest_cache import ImageRecord
from pixkiln.tasks._datasets.manifest import Entry
from pixkiln.tasks._datasets.value_range import format_range
from pixkiln.tasks._system.text import format_list

_MIN_LEVELS = 4
_MAX_CLIPPED_SHARE = 0.1
_LOSSES = {
    Traits.MORE_PAGES: "have several pages, and only the first is used",
    Traits.UNUSED_BANDS: "have bands that are not used: at most the first three are read",
}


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

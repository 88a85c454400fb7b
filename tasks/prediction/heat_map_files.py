"""`predict --explain`: a folder with a heat map for each image."""

import hashlib
import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from pixkiln.model_zoo.errors import ImageError, InputError
from pixkiln.model_zoo.images.decoder import OpenedImage, read_pixels
from pixkiln.tasks.config.settings import Limits
from pixkiln.tasks.evaluation.scorer import reserved_gpus
from pixkiln.tasks.prediction.listing import source_covers, source_locations, stream_files
from pixkiln.tasks.prediction.predictor import batch_files
from pixkiln.tasks.prediction.rows import SkipReason, row_key
from pixkiln.tasks.registry.references import ResolvedModel
from pixkiln.tasks.runtime.progress import progress
from pixkiln.tasks.storage.base import (
    RefusedError,
    StoredFile,
    UnreadableFileError,
    check_writable,
    local_path,
)
from pixkiln.tasks.storage.outputs import writing_output
from pixkiln.tasks.storage.store import read_file

if TYPE_CHECKING:
    from pixkiln.tasks.evaluation.heat_maps import Explainer

log = logging.getLogger(__name__)

_MIN_SIDE = 224
_MAX_SIDE = 1024
_MAX_STEM_BYTES = 150
_MAX_EXAMPLES = 12
_ORIGIN_KEY = "pixkiln.origin"
"""A PNG text chunk with the model's key and the image's stamp."""


class Example(NamedTuple):
    path: str
    label: str
    picture: Image.Image


@dataclass
class HeatMapFiles:
    folder: Path
    written: int = 0
    kept: int = 0
    examples: list[Example] = field(default_factory=list)


def check_heat_map_folder(folder: str, sources: Iterable[str]) -> None:
    path = local_path(folder)
    check_writable(path)
    for location in source_locations(sources):
        if source_covers(location, f"{path}/{heat_map_name('image')}"):
            raise InputError(
                f"{path} is inside the source {location}, so the heat maps would be read as input "
                "images. Set explain to a folder outside it."
            )


def heat_map_name(path: str) -> str:
    """The hash keeps apart the images that have the same name in different folders."""
    stem = PurePosixPath(path).stem.encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
    return f"{stem}-{hashlib.sha256(path.encode()).hexdigest()[:8]}.png"


def write_heat_maps(
    model: ResolvedModel, sources: Iterable[str], folder: str, limits: Limits
) -> HeatMapFiles:
    """A file that cannot be decoded gets none. Its row has the reason."""
    from pixkiln.tasks.evaluation.heat_maps import Explainer  # Imports torch.

    files = HeatMapFiles(local_path(folder))
    with reserved_gpus() as gpus, progress("Heat maps", None, "images") as report:
        explainer = cache(lambda: Explainer(model.folder, gpus[0] if gpus else "cpu"))
        for file, item in _images(sources, limits):
            path, stamp = row_key(file)
            target = files.folder / heat_map_name(path)
            origin = f"{model.key} {stamp}"
            if _origin_of(target) == origin:
                files.kept += 1
                continue
            with suppress(ImageError, UnreadableFileError, RefusedError):
                content = item if isinstance(item, bytes) else read_file(item)
                example = Example(path, *_draw(explainer(), content))
                _save(example, target, origin)
                files.written += 1
                files.examples += [example][: _MAX_EXAMPLES - len(files.examples)]
            report(files.written)
    log.info(
        f"Wrote {files.written:,} heat map(s) to {files.folder}; {files.kept:,} were up to date."
    )
    return files


def _images(
    sources: Iterable[str], limits: Limits
) -> Iterator[tuple[StoredFile, StoredFile | bytes]]:
    for [(file, item)] in batch_files(stream_files(sources, limits, may_be_empty=True), 1, limits):
        if not isinstance(item, SkipReason):
            yield file, item


def _draw(explainer: "Explainer", content: bytes) -> tuple[str, Image.Image]:
    """The label, and its heat map over the image in its own proportions."""
    from pixkiln.tasks.evaluation.heat_maps import overlay  # Imports torch.

    preprocessing = explainer.card.preprocessing
    label, heat = explainer.explain(read_pixels(content, preprocessing))
    image = OpenedImage(content, preprocessing.decoder_version).to_rgb(preprocessing.value_range)
    scale = min(max(*image.size, _MIN_SIDE), _MAX_SIDE) / max(image.size)
    width, height = (max(1, round(side * scale)) for side in image.size)
    return label, overlay(image.resize((width, height)), heat)


def _save(example: Example, target: Path, origin: str) -> None:
    metadata = PngInfo()
    metadata.add_text(_ORIGIN_KEY, origin)
    metadata.add_itxt("Source", example.path)
    metadata.add_itxt("Title", example.label)
    with writing_output(target) as draft:
        example.picture.save(draft.path, "PNG", pnginfo=metadata, compress_level=3)


def _origin_of(path: Path) -> str | None:
    with suppress(OSError), Image.open(path, formats=["PNG"]) as image:
        return image.info.get(_ORIGIN_KEY)
    return None

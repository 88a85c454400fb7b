"""Deciding which listed files to ignore: those that are not images, and those that globs reject."""

import fnmatch
import re
from collections.abc import Sequence

from pixkiln.model_zoo.images.decoder import looks_like_image
from pixkiln.tasks.data.manifest import Reason, ReasonKind
from pixkiln.tasks.storage.base import RefusedError, StoredFile, UnreadableFileError
from pixkiln.tasks.storage.store import read_file

_IMAGE_SUFFIX = re.compile(
    r"\.(jpe?g|jpe|jfif|png|webp|tiff?|bmp|gif|p[bgp]m|avif|hei[cf])$", re.IGNORECASE
)
_NON_IMAGE_SUFFIX = re.compile(
    r"\.(txt|md|[ct]sv|jsonl?|xml|xmp|ya?ml|toml|html?|pdf|py|ipynb|aae|mov|mp4|zip|gz|dng"
    r"|parquet|arrow|tar|cls)$",
    re.IGNORECASE,
)
_SYSTEM_PATH = re.compile(
    r"(^|/)("
    r"\.(?!\.?/)"  # A hidden file or folder, but not "./" or "../".
    r"|(__MACOSX|@eaDir|\$RECYCLE\.BIN)/"
    r"|([^/]*\.|_)pixkiln/"  # A prediction output's sidecar, with its copies of images to label.
    r"|(thumbs\.db|desktop\.ini)$"
    r")",
    re.IGNORECASE,
)
_SIGNATURE_BYTES = 16

# These have no details, so all entries can share them.
_SYSTEM_FILE = Reason(ReasonKind.SYSTEM_FILE)
_NOT_AN_IMAGE = Reason(ReasonKind.NOT_AN_IMAGE)
_NOT_INCLUDED = Reason(ReasonKind.NOT_INCLUDED)
_EXCLUDED = Reason(ReasonKind.EXCLUDED)


def is_system_file(name: str) -> bool:
    return bool(_SYSTEM_PATH.search(name))


def has_image_suffix(name: str) -> bool | None:
    """None if the suffix is unknown or missing. The file's first bytes must then decide."""
    if _IMAGE_SUFFIX.search(name):
        return True
    if _NON_IMAGE_SUFFIX.search(name):
        return False
    return None


def starts_like_an_image(file: StoredFile) -> bool:
    try:
        return looks_like_image(read_file(file, _SIGNATURE_BYTES))
    except UnreadableFileError:
        return False
    except RefusedError:  # It may be one, so it must be reported as skipped, with this cause.
        return True


def why_not_an_image(file: StoredFile) -> Reason | None:
    """None if the file should be decoded."""
    if is_system_file(file.name):
        return _SYSTEM_FILE
    is_image = has_image_suffix(file.name)
    if is_image is None:
        is_image = starts_like_an_image(file)
    return None if is_image else _NOT_AN_IMAGE


class GlobFilter:
    """The `include` and `exclude` parameters.

    A glob matches a relative path, or any sequence of whole names in it: "old" matches
    "a/old/1.png".
    """

    def __init__(self, include: Sequence[str] | None, exclude: Sequence[str] | None) -> None:
        self._include = _compile_globs(include or ())
        self._exclude = _compile_globs(exclude or ())

    def why_rejected(self, name: str) -> Reason | None:
        """None if the file passes."""
        if self._include and not self._include.match(f"/{name}/"):
            return _NOT_INCLUDED
        if self._exclude and self._exclude.match(f"/{name}/"):
            return _EXCLUDED
        return None


def _compile_globs(globs: Sequence[str]) -> re.Pattern[str] | None:
    """One pattern for all the globs. It expects a path with a slash added at each end."""
    variants = set()
    for glob in globs:
        trimmed = glob.removeprefix("./").removeprefix("**/").strip("/")
        if trimmed:
            variants.add(trimmed)
            variants.add(trimmed.replace("/**/", "/"))  # "**" also matches no folder at all.
    if not variants:
        return None
    patterns = (fnmatch.translate(f"*/{variant}/*") for variant in variants)
    return re.compile("|".join(patterns), re.IGNORECASE)

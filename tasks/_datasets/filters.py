"""Which files are not meant as images at all."""

import re
from collections.abc import Sequence
from fnmatch import translate

from pixkiln.model_zoo._images import looks_like_image
from pixkiln.tasks._storage.base import StoredFile, UnreadableFileError
from pixkiln.tasks._storage.store import read_file

_IMAGE = re.compile(r"\.(jpe?g|jpe|jfif|png|webp|tiff?|bmp|gif|p[bgp]m|avif|hei[cf])$", re.I)
_NOT_IMAGE = re.compile(
    r"\.(txt|md|[ct]sv|jsonl?|xml|xmp|ya?ml|toml|html?|pdf|py|ipynb|aae|mov|mp4|zip|gz|dng"
    r"|parquet)$",
    re.I,
)
_SYSTEM = re.compile(
    r"(^|/)(\.(?!\.?/)|(__MACOSX|@eaDir|\$RECYCLE\.BIN)/|(thumbs\.db|desktop\.ini)$)", re.I
)


def is_system_file(name: str) -> bool:
    return bool(_SYSTEM.search(name))


def has_image_suffix(name: str) -> bool | None:
    """None for an unknown suffix, or none: the file's first bytes must then decide."""
    return True if _IMAGE.search(name) else False if _NOT_IMAGE.search(name) else None


def starts_like_an_image(file: StoredFile) -> bool:
    try:
        return looks_like_image(read_file(file, 16))
    except UnreadableFileError:
        return False


def why_not_an_image(file: StoredFile) -> str | None:
    if is_system_file(file.name):
        return "hidden or system file"
    by_name = has_image_suffix(file.name)
    return None if by_name or (by_name is None and starts_like_an_image(file)) else "not an image"


class Globs:
    """A glob matches a relative path, or any run of whole folder and file names in it."""

    def __init__(self, include: Sequence[str] | None, exclude: Sequence[str] | None) -> None:
        self._include, self._exclude = _compile(include), _compile(exclude)

    def why_left_out(self, name: str) -> str | None:
        if self._include and not self._include.match(f"/{name}/"):
            return "not matched by include"
        if self._exclude and self._exclude.match(f"/{name}/"):
            return "matched by exclude"
        return None


def _compile(globs: Sequence[str] | None) -> re.Pattern[str] | None:
    plain = (glob.removeprefix("./").removeprefix("**/").strip("/") for glob in globs or ())
    forms = {form for glob in plain if glob for form in (glob, glob.replace("/**/", "/"))}
    return re.compile("|".join(translate(f"*/{form}/*") for form in forms), re.I) if forms else None

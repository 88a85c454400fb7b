"""What every store has in common."""

from dataclasses import dataclass

from pixkiln.model_zoo._errors import PixkilnError


@dataclass(slots=True)
class StoredFile:
    name: str
    """The path inside its source, with forward slashes."""
    location: str
    """An absolute path or an s3:// URI."""
    size: int
    stamp: str
    """Changes whenever the content may have. Empty if the file is missing."""
    offset: int = 0
    """Where it starts in `location`, which holds many files for an archive."""
    label: str | None = None
    """Given by a source whose class names cannot be folder names."""


class UnreadableFileError(Exception):
    """One file cannot be read, for a reason of its own."""


class RefusedError(PixkilnError):
    """A store refused one request, also when asked again. It may be so for one object alone."""

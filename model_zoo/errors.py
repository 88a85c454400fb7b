"""Errors that are shown as a message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

_MAX_LISTED_CHOICES = 12


class PixkilnError(Exception):
    """The work failed, and the message says why. The exit status is 1."""


class InputError(PixkilnError, ValueError):
    """The user's parameters, settings or data are not valid. The exit status is 2."""


class ImageError(InputError):
    """The file is damaged, or is not an image in a format that pixkiln reads."""


class ImageLimitError(ImageError):
    """The image is larger than a limit, which the user can raise."""


class CancelledError(PixkilnError):
    """The run was cancelled."""


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """A hint to append to an error: the closest valid name, or all of them if they are few.

    The hint is empty, or starts with a space.
    """
    by_lowercase = {name.lower(): name for name in valid}
    matches = get_close_matches(wrong.lower(), by_lowercase, n=1)
    if matches:
        return f' Did you mean "{by_lowercase[matches[0]]}"?'
    if 0 < len(by_lowercase) <= _MAX_LISTED_CHOICES:
        return f" Choose from: {', '.join(by_lowercase.values())}."
    return ""

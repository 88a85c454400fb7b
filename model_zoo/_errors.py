"""Errors whose message is the whole story, so that no traceback is shown."""

from collections.abc import Iterable
from difflib import get_close_matches


class PixkilnError(Exception):
    """The work failed, for the reason given. Exit status 1."""


class InputError(PixkilnError, ValueError):
    """What the user asked for cannot be done as given. Exit status 2."""


class CancelledError(PixkilnError):
    """The run was cancelled."""


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """A sentence, with a leading space, that names the nearest valid name or lists a few."""
    by_lower = {name.lower(): name for name in valid}
    if nearest := get_close_matches(wrong.lower(), by_lower, n=1):
        return f' Did you mean "{by_lower[nearest[0]]}"?'
    if 0 < len(by_lower) <= 12:
        return f" Choose from: {', '.join(by_lower.values())}."
    return ""

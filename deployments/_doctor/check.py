"""One finding."""

from collections.abc import Callable
from dataclasses import dataclass

from pixkiln.model_zoo._errors import PixkilnError


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    """What was found and, on a failure, what to do."""


def judged(name: str, found: str, fault: object, remedy: str) -> Check:
    return Check(name, not fault, f"{found}. {remedy}" if fault else found)


def attempted(name: str, look: Callable[[], str]) -> Check:
    try:
        return Check(name, True, look())
    except PixkilnError as error:
        return Check(name, False, str(error))

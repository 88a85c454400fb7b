"""The history of a model's champion: who changed it, when and why.

Each change is a numbered tag on the registered model, written under the model's lock. It is stored
as unfinished before any alias moves, and counts from the moment that `champion` has moved. So a
process that is killed neither loses an entry nor leaves a false one.
"""

import getpass
import json
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, Self

from pixkiln.model_zoo.card import check_version
from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.registry.version import CHANGE_TAG_PREFIX, VERDICT_TAG, ListedVersion

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
GATE = "gate"
MANUAL_REASON = "By hand."
_UNRECORDED_REASON = "The alias was moved in MLflow, or by hand with an earlier release of pixkiln."
_MAX_REASON_LENGTH = 2000  # A tag holds 5,000 characters.

Kind = Literal["gate", "approval", "rollback", "manual", "unrecorded"]
_KINDS: dict[int | str | None, Kind] = {
    GATE: "gate",
    "pending": "approval",
    "previous": "rollback",
    None: "unrecorded",
}


def login_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"user {os.getuid()}"


@dataclass(frozen=True, kw_only=True)
class Cause:
    """Who asked for a new champion, when and why. Only an unrecorded change has a None."""

    asked_for: int | str | None
    """`GATE`, or the number or alias that a person gave."""
    by: str | None = field(default_factory=login_name)
    reason: str = MANUAL_REASON
    time: datetime | None = field(default_factory=lambda: datetime.now(UTC))


@dataclass(frozen=True, kw_only=True)
class Change(Cause):
    version: int
    replaced: int | None = None
    is_finished: bool = True
    """False until the other aliases have followed `champion`."""

    @property
    def kind(self) -> Kind:
        return _KINDS.get(self.asked_for, "manual")

    def to_json(self) -> str:
        stored: dict[str, Any] = {"format_version": FORMAT_VERSION, **asdict(self)}
        stored["time"] = self.time and self.time.isoformat()
        stored["reason"] = " ".join(self.reason.split())[:_MAX_REASON_LENGTH]
        return json.dumps(stored, ensure_ascii=False).encode(errors="replace").decode()

    @classmethod
    def from_json(cls, text: str) -> Self:
        stored = json.loads(text)
        check_version("history of champions", stored.pop("format_version"), FORMAT_VERSION)
        return cls(**stored | {"time": stored["time"] and datetime.fromisoformat(stored["time"])})


def change_tag(position: int) -> str:
    return f"{CHANGE_TAG_PREFIX}{position:06}"


def recorded_changes(model_tags: Mapping[str, str], champion: int | None) -> dict[int, Change]:
    """By position, oldest first. One that was killed before it moved the champion is left out."""
    changes = {}
    for key in sorted(key for key in model_tags if key.startswith(CHANGE_TAG_PREFIX)):
        try:
            changes[int(key.removeprefix(CHANGE_TAG_PREFIX))] = Change.from_json(model_tags[key])
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError):  # It must not stop a rollback.
            log.warning(f"The tag {key} was edited in MLflow, and is left out of the history.")
    return {
        position: change
        for position, change in changes.items()
        if change.is_finished or change.version == champion
    }


def full_history(model_tags: Mapping[str, str], versions: Sequence[ListedVersion]) -> list[Change]:
    """Every change that is known, oldest first, with those that nothing recorded at the time."""
    champion = next((each.number for each in versions if "champion" in each.aliases), None)
    recorded = recorded_changes(model_tags, champion).values()
    judged = {change.version for change in recorded if change.kind in ("gate", "approval")}
    # Releases 0.1 and 0.2 stored only the gate's verdict.
    history = [
        Change(
            version=version.number,
            asked_for=GATE,
            by=GATE,
            reason=json.loads(version.tags[VERDICT_TAG])["reason"],
            time=version.registered,
        )
        for version in sorted(versions, key=lambda version: version.number)
        if version.number not in judged and version.was_promoted
    ]

    def lead_to(number: int | None) -> None:
        if number is not None and (not history or history[-1].version != number):
            history.append(
                Change(
                    version=number, asked_for=None, by=None, reason=_UNRECORDED_REASON, time=None
                )
            )

    for change in recorded:
        lead_to(change.replaced)
        history.append(change)
    lead_to(champion)
    return history

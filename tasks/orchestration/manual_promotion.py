"""Changing a model's champion by hand, for the commands and for the flow `promote`.

`previous` and `challenger` mean the versions that had those aliases when the user asked. A run can
start much later, so it first checks that the champion is still the one that the user saw.
"""

import json
import shlex
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.registry.registry import Registry
from pixkiln.tasks.registry.version import BY_HAND_TAG, ModelVersion

MANUAL_REASON = "By hand."
_DATE_HEADER_LAG = timedelta(seconds=2)  # It has whole seconds, and is renewed once a second.


@dataclass(frozen=True, kw_only=True)
class Submission:
    """The flow run that asks for a change."""

    time: datetime
    """By the Prefect server's clock."""
    is_retry: bool


@dataclass(frozen=True, kw_only=True)
class Promotion:
    champion: ModelVersion
    replaced: ModelVersion | None
    """The champion before it."""
    is_changed: bool

    @property
    def summary(self) -> str:
        text = f"Version {self.champion.number} is the champion of {self.champion.name}"
        text += f", in place of version {self.replaced.number}." if self.replaced else "."
        return text if self.is_changed else f"{text} It was already, so nothing was changed."


def set_champion(
    name: str, number_or_alias: int | str, *, has_prefect: bool, run: Submission | None = None
) -> Promotion:
    registry = Registry()
    registry.require(name, "latest")  # The lock would register a misspelt name.
    with registry.lock(name):
        champion = registry.find(name, "champion")
        is_repeat = champion and run and _is_repeat(champion, number_or_alias, run)
        version = champion if champion and is_repeat else registry.require(name, number_or_alias)
        is_changed = champion is None or champion.number != version.number
        if is_changed:
            change = {"time": _now(has_prefect).isoformat(), "asked_for": number_or_alias}
            registry.set_tags(version, {BY_HAND_TAG: json.dumps(change)})
            registry.make_champion(version)
        elif number_or_alias == "previous" and not is_repeat:
            raise InputError(
                f"Version {version.number} is already the champion of {name}, and also the "
                "previous one: the alias was moved in MLflow. Nothing was changed. To choose "
                f"another version, run: pixkiln promote {shlex.quote(name)} VERSION"
            )
        replaced = champion if is_changed else registry.find(name, "previous")
    registry.refresh_snapshot()
    if replaced and replaced.number == version.number:
        replaced = None
    return Promotion(champion=version, replaced=replaced, is_changed=is_changed)


def _is_repeat(champion: ModelVersion, asked_for: int | str, run: Submission) -> bool:
    """Whether this is a double click or a retry, of a change that has been made since."""
    if isinstance(asked_for, int) and not run.is_retry:
        return False
    change = json.loads(champion.tags.get(BY_HAND_TAG, "{}"))
    is_newer = bool(change) and datetime.fromisoformat(change["time"]) > run.time
    if is_newer and change["asked_for"] == asked_for:
        return True
    is_newer = is_newer or any(
        version.number == champion.number and version.registered > run.time
        for version in Registry().list_versions(champion.name)
    )
    if is_newer and not run.is_retry:
        raise InputError(
            f"Nothing was changed: version {champion.number} became the champion of "
            f'{champion.name} after this run was submitted, so "{asked_for}" may mean another '
            "version than you did. Start a new run, with the version's number."
        )
    return is_newer


def _now(has_prefect: bool) -> datetime:
    """By the clock that dates the runs. This machine's is used as far as it agrees with that."""
    if not has_prefect:
        return datetime.now(UTC)

    from pixkiln.tasks.orchestration.client import call_prefect  # Imports Prefect.

    header = call_prefect(lambda client: client.hello()).headers.get("Date")
    now = datetime.now(UTC)
    earliest = parsedate_to_datetime(header) if header else now
    return min(max(now, earliest), earliest + _DATE_HEADER_LAG)

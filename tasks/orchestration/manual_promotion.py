"""Changing a model's champion by hand, for the commands and for the flow `promote`.

An alias means the version that had it when the user asked. A run can start much later, so it first
checks that the registry is still as the user saw it.
"""

import logging
import shlex
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from typing import Literal

from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.tasks.config.parameters import PromoteParameters
from pixkiln.tasks.evaluation.gate import Verdict
from pixkiln.tasks.evaluation.judging import Terms, judge_again
from pixkiln.tasks.labels.store import LabelStore
from pixkiln.tasks.labels.training import labels_for_scoring
from pixkiln.tasks.registry.champions import MANUAL_REASON, Cause, login_name
from pixkiln.tasks.registry.registry import Registry
from pixkiln.tasks.registry.version import TERMS_TAG, VERDICT_TAG, ModelVersion, number_of

log = logging.getLogger(__name__)

_DATE_HEADER_LAG = timedelta(seconds=2)  # It has whole seconds, and is renewed once a second.
_DEFAULT_REASONS: dict[int | str, str] = {"pending": "Approved.", "previous": "Rolled back."}


@dataclass(frozen=True, kw_only=True)
class Submission:
    """The flow run that asks for a change."""

    time: datetime
    """By the Prefect server's clock."""
    is_retry: bool
    by: str | None = None
    """Who submitted it to a deployment, as far as Prefect knows."""


@dataclass(frozen=True, kw_only=True)
class Decision:
    """What a person's request came to."""

    version: int
    summary: str


def decide(
    params: PromoteParameters, *, has_prefect: bool, run: Submission | None = None
) -> Decision:
    """Promote, approve, decline or roll back."""
    registry = Registry()
    registry.require(params.name, "latest")  # The lock would register a misspelt name.
    decider = _Decider(registry, params, has_prefect, run)
    try:
        if params.decline:
            return decider.decline()
        return decider.approve() if params.version == "pending" else decider.promote()
    finally:
        registry.refresh_snapshot()


class _Decider:
    def __init__(
        self,
        registry: Registry,
        params: PromoteParameters,
        has_prefect: bool,
        run: Submission | None,
    ) -> None:
        self._registry = registry
        self._params = params
        self._name = params.name
        self._has_prefect = has_prefect
        self._run = run
        self._by = params.by or (run and run.by) or login_name()

    def promote(self) -> Decision:
        registry, asked_for = self._registry, self._params.version
        with registry.lock(self._name):
            champion = registry.find(self._name, "champion")
            if champion and (self._is_repeat() or self._is_overtaken(champion)):
                return self._unchanged(champion)
            version = registry.require(self._name, asked_for)
            if number_of(champion) == version.number and asked_for == "previous":
                raise InputError(
                    f"Version {version.number} is already the champion of {self._name}, and also "
                    "the previous one: the alias was moved in MLflow. Nothing was changed. To "
                    "choose another version, give its number, as in: "
                    f"pixkiln promote {shlex.quote(self._name)} VERSION"
                )
            return self._make_champion(version, champion)

    def approve(self) -> Decision:
        """Scoring can take minutes, so it happens outside the lock, and may have to be repeated."""
        registry = self._registry
        compared: tuple[ModelVersion, ModelVersion | None, Verdict] | None = None
        while True:
            with registry.lock(self._name):
                champion = registry.find(self._name, "champion")
                if champion and self._is_repeat():
                    return self._unchanged(champion)
                version = self._waiting(compared[0].number if compared else None)
                if compared and number_of(compared[1]) == number_of(champion):
                    return self._conclude(version, champion, compared[2])
                is_current = TERMS_TAG in version.tags and _verdict(version).pending
                if is_current and Terms.of(version).champion == number_of(champion):
                    return self._conclude(version, champion, _verdict(version))
            log.info(f"The champion has changed, so version {version.number} is compared again.")
            copies = LabelStore(self._name).files
            stored = labels_for_scoring(self._name)
            labels = stored.labels if stored else {}
            compared = version, champion, judge_again(registry, version, champion, copies, labels)

    def decline(self) -> Decision:
        asked_for = self._params.version
        with self._registry.lock(self._name):
            version = self._waiting(asked_for if isinstance(asked_for, int) else None)
            reason = f"Declined by {self._by}. {self._params.reason or ''}".strip()
            self._reject(version, replace(_verdict(version), reason=reason))
        summary = f"Version {version.number} of {self._name} was declined, and is the challenger."
        return Decision(version=version.number, summary=summary)

    def _waiting(self, expected: int | None) -> ModelVersion:
        """Nobody may decide on a version that arrived after they had asked."""
        versions = self._registry.list_versions(self._name)
        version = next((each for each in versions if "pending" in each.aliases), None)
        if version is None:
            raise InputError(
                f"No version of {self._name} waits for approval. To promote another version, give "
                "its number. MLflow shows what became of each."
            )
        is_newer = self._run is not None and version.registered > self._run.time
        if is_newer or expected not in (None, version.number):
            raise InputError(
                f"Nothing was changed: it is now version {version.number} of {self._name} that "
                "waits for approval. Look at its report, and then decide again."
            )
        return version

    def _conclude(
        self, version: ModelVersion, champion: ModelVersion | None, verdict: Verdict
    ) -> Decision:
        if not (verdict.promoted or verdict.pending):
            reason = f"The champion changed while it waited for approval. {verdict.reason}"
            self._reject(version, replace(verdict, reason=reason))
            raise PixkilnError(
                f"Version {version.number} of {self._name} was not promoted, and is now the "
                f"challenger. {reason}"
            )
        # Whoever finishes the change of champion marks this verdict as approved.
        waiting = replace(verdict, promoted=False, pending=True)
        self._registry.set_tags(version, {VERDICT_TAG: waiting.to_json()})
        decision = self._make_champion(version, champion)
        return replace(decision, summary=f"{decision.summary} {verdict.reason}")

    def _reject(self, version: ModelVersion, verdict: Verdict) -> None:
        """The version waits until the last write, so an interrupted call can be repeated."""
        rejected = replace(verdict, promoted=False, pending=False)
        self._registry.set_tags(version, {VERDICT_TAG: rejected.to_json()})
        self._registry.set_aside(version, "challenger")
        self._announce("rejected", version.number, verdict.reason)

    def _announce(self, kind: Literal["promoted", "rejected"], number: int, reason: str) -> None:
        if self._has_prefect:
            from pixkiln.tasks.orchestration.runs import emit_model_event  # Imports Prefect.

            emit_model_event(kind, self._name, number, reason)

    def _make_champion(self, version: ModelVersion, champion: ModelVersion | None) -> Decision:
        asked_for = self._params.version
        reason = self._params.reason or _DEFAULT_REASONS.get(asked_for, MANUAL_REASON)
        time = _now(self._has_prefect)
        cause = Cause(asked_for=asked_for, by=self._by, reason=reason, time=time)
        self._registry.make_champion(version, cause)
        if number_of(champion) == version.number:
            return self._unchanged(version)
        self._announce("promoted", version.number, reason)
        return Decision(version=version.number, summary=_describe(version, champion))

    def _unchanged(self, champion: ModelVersion) -> Decision:
        text = _describe(champion, self._registry.find(self._name, "previous"))
        summary = f"{text} It was already, so nothing was changed."
        return Decision(version=champion.number, summary=summary)

    def _is_repeat(self) -> bool:
        """Whether this is a double click or a retry, of a change that has been made since."""
        interrupted = self._registry.finish_change(self._name)
        if interrupted:
            self._announce("promoted", interrupted.version, interrupted.reason)
            if interrupted.asked_for == self._params.version:
                return True
        change = self._change_since_submission()
        return change is not None and change.asked_for == self._params.version

    def _is_overtaken(self, champion: ModelVersion) -> bool:
        """Whether something else has changed the champion since. Only a retry may go on then."""
        run, asked_for = self._run, self._params.version
        if run is None or (isinstance(asked_for, int) and not run.is_retry):
            return False
        is_newer = self._change_since_submission() is not None or any(
            version.number == champion.number and version.registered > run.time
            for version in self._registry.list_versions(self._name)
        )
        if is_newer and not run.is_retry:
            raise InputError(
                f"Nothing was changed: version {champion.number} became the champion of "
                f'{self._name} after this run was submitted, so "{asked_for}" may mean another '
                "version than you did. Start a new run, with the version's number."
            )
        return is_newer

    def _change_since_submission(self) -> Cause | None:
        """The last change, if a person made it. The gate's are dated by a worker's clock."""
        if self._run is None:
            return None
        last = self._registry.history(self._name)[-1]
        is_newer = last.kind != "gate" and last.time is not None and last.time > self._run.time
        return last if is_newer else None


def _verdict(version: ModelVersion) -> Verdict:
    """A version that got its alias in MLflow may have none."""
    stored = version.tags.get(VERDICT_TAG)
    return Verdict.from_json(stored) if stored else Verdict(promoted=False, reason="")


def _describe(champion: ModelVersion, replaced: ModelVersion | None) -> str:
    text = f"Version {champion.number} is the champion of {champion.name}"
    is_other = replaced is not None and replaced.number != champion.number
    return f"{text}, in place of version {number_of(replaced)}." if is_other else f"{text}."


def _now(has_prefect: bool) -> datetime:
    """By the clock that dates the runs. This machine's is used as far as it agrees with that."""
    if not has_prefect:
        return datetime.now(UTC)

    from pixkiln.tasks.orchestration.client import call_prefect  # Imports Prefect.

    header = call_prefect(lambda client: client.hello()).headers.get("Date")
    now = datetime.now(UTC)
    earliest = parsedate_to_datetime(header) if header else now
    return min(max(now, earliest), earliest + _DATE_HEADER_LAG)

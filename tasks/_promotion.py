"""The step that decides whether a new version becomes the champion."""

import json
import shlex
from dataclasses import asdict
from pathlib import Path

from pixkiln.model_zoo._card import read_card
from pixkiln.tasks._checking import VERDICT_TAG, labels_of
from pixkiln.tasks._datasets.findings import some
from pixkiln.tasks._datasets.prepared import Dataset
from pixkiln.tasks._models.scoring import Scores, answer
from pixkiln.tasks._promotion_lock import promotion_lock
from pixkiln.tasks._reports.events import announce
from pixkiln.tasks._request import Request
from pixkiln.tasks._steps import log, step
from pixkiln.tasks._tracking import gate
from pixkiln.tasks._tracking.gate import Comparison, Verdict
from pixkiln.tasks._tracking.version import Version


@step
def promote_model(request: Request, data: Dataset, version: Version, scores: Scores) -> Verdict:
    """Make the version `champion` if it earns it, and otherwise `challenger`."""
    from pixkiln.tasks._tracking import registry

    patience, name = request.settings.jobs.outage_seconds, version.name
    if stored := version.tags.get(VERDICT_TAG):  # A retry must not undo a later rollback.
        earlier = json.loads(stored)
        earlier["comparison"] = earlier["comparison"] and Comparison(**earlier["comparison"])
        return Verdict(**earlier)
    while True:
        # Scoring can take minutes, so it happens outside the lock, and again if it was overtaken.
        champion = registry.find(name, "champion", patience)
        if champion and champion.number == version.number:
            verdict = Verdict(promoted=True, reason="It was promoted before the run was retried.")
        else:
            verdict = _judge(request, data, version, champion, scores)
        with promotion_lock(name, patience):
            now = registry.find(name, "champion", patience)
            if (now and now.number) != (champion and champion.number):
                continue
            if verdict.promoted:
                registry.make_champion(version, patience)
            else:
                registry.set_alias(version, "challenger", patience)
            registry.set_tag(version, VERDICT_TAG, json.dumps(asdict(verdict)), patience)
        log.info(f"{'Promoted' if verdict.promoted else 'Not promoted'}. {verdict.reason}")
        announce(
            "promoted" if verdict.promoted else "rejected", name, version.number, verdict.reason
        )
        return verdict


def _judge(
    request: Request, data: Dataset, version: Version, champion: Version | None, scores: Scores
) -> Verdict:
    from pixkiln.tasks._tracking.registry import model_folder

    tested = {name: c["recall"] for name, c in scores.per_class.items() if c["count"]}
    objection = gate.below_floor({n: tested.get(n) for n in data.classes}, request.given.min_recall)
    if champion is None:
        return Verdict(promoted=not objection, reason=objection or "There was no champion yet.")

    settings = request.settings
    folders: list[Path] = [
        model_folder(v, settings.jobs.outage_seconds) for v in (champion, version)
    ]
    old, new = (answer(folder, data, ("test",), settings.limits) for folder in folders)
    by_hand = f"If that is meant: pixkiln promote {shlex.quote(version.name)} {version.number}"
    if not (fair := old.keys() & new.keys()):
        reason = f"No test image is new to both models, so they cannot be compared. {by_hand}"
        return Verdict(promoted=False, reason=reason)
    old_card, new_card = map(read_card, folders)
    added = [name for name in new_card.classes if name not in old_card.classes]
    then = labels_of(champion, settings.jobs.outage_seconds)
    earlier = [
        (then[digest], new[digest].label, old[digest].guess, new[digest].guess)
        for digest in fair & then.keys()
        if new[digest].label in old_card.classes
    ]
    if removed := [name for name in old_card.classes if name not in new_card.classes]:
        objection = f"It would lose the champion's class(es) {some(removed)}. {by_hand}."
    elif doubt := gate.doubt_labels(earlier, champion.number, same_classes=not added):
        objection = f"{doubt} {by_hand}."
    outcomes = [(new[digest].label, old[digest].guess, new[digest].guess) for digest in fair]
    return gate.judge(
        gate.compare(outcomes, new_card.provenance["recipe"]["metric"], champion.number),
        min_gain=request.given.min_gain,
        added=added,
        objection=objection,
    )

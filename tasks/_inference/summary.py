"""What the rows add up to, and whether the new ones look like those before."""

import heapq
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pixkiln.model_zoo._card import SCORES_FILE
from pixkiln.tasks._inference.rows import PredictResult, Row

_TO_LABEL = 100
_MIX_SHIFT, _CONFIDENCE_FALL = 0.1, 0.05
_CONFIDENCE_NOISE = 0.6  # Three times a confidence's usual standard deviation.


@dataclass(frozen=True, kw_only=True)
class ClassDistribution:
    """A model's answers on some images."""

    model: str
    labels: dict[str, int]
    confidence: float

    @property
    def count(self) -> int:
        return sum(self.labels.values())

    def share(self, label: str) -> float:
        return self.labels.get(label, 0) / self.count


class RowStats:
    def __init__(self, run: str) -> None:
        self.counts: Counter[str] = Counter()
        self.versions: Counter[str] = Counter()
        self.least_sure: list[Row] = []
        self._run, self._confidence = run, 0.0
        self._labels: Counter[str] = Counter()

    def add(self, rows: list[Row]) -> None:
        statuses = Counter(row.status for row in rows)
        ok, ignored = statuses["ok"], statuses["ignored"]
        self.counts.update(ok=ok, ignored=ignored, failed=len(rows) - ok - ignored)
        self.versions.update(row.model_version for row in rows if row.status == "ok")
        new = [row for row in rows if row.status == "ok" and row.run == self._run]
        self._labels.update(row.label or "" for row in new)
        self._confidence += sum(map(_confidence, new))
        self.least_sure = heapq.nsmallest(_TO_LABEL, self.least_sure + new, key=_confidence)

    def passing(self, parts: Iterable[list[Row]]) -> Iterator[Row]:
        """Count all rows, and pass on those that the user sees."""
        for rows in parts:
            self.add(rows)
            yield from (row for row in rows if row.status != "ignored")

    def result(self, model_version: str) -> PredictResult:
        """For rows that are all new."""
        return PredictResult(
            listed=self.counts.total(),
            scored=self.counts["ok"],
            ignored=self.counts["ignored"],
            failed=self.counts["failed"],
            model_version=model_version,
        )

    def mix(self, model: str) -> ClassDistribution | None:
        """Of the images that this run scored."""
        if not (count := self._labels.total()):
            return None
        return ClassDistribution(
            model=model, labels=dict(self._labels), confidence=self._confidence / count
        )


def _confidence(row: Row) -> float:
    return row.confidence or 0.0


def mix_on_test_split(folder: Path, model: str) -> ClassDistribution | None:
    if not (folder / SCORES_FILE).exists():
        return None
    scores = json.loads((folder / SCORES_FILE).read_bytes())
    labels = {name: figures["predicted"] for name, figures in scores["per_class"].items()}
    return ClassDistribution(model=model, labels=labels, confidence=scores["mean_confidence"])


def drift(now: ClassDistribution, before: ClassDistribution, title: str) -> list[str]:
    """A sentence for each change that is larger than chance would make at these sizes."""
    spread, found = math.sqrt(1 / now.count + 1 / before.count), []
    names = sorted(now.labels.keys() | before.labels.keys())
    change = {name: abs(now.share(name) - before.share(name)) for name in names}
    total = now.count + before.count
    pooled = ((now.labels.get(name, 0) + before.labels.get(name, 0)) / total for name in names)
    # The distance between two samples of one mix averages 0.4 times this sum, and varies by less
    # than half of `spread`.
    chance = spread * (0.4 * sum(math.sqrt(share * (1 - share)) for share in pooled) + 1)
    if (moved := sum(change.values()) / 2) > _MIX_SHIFT + chance:
        most = max(names, key=change.__getitem__)
        found.append(
            f"The class mix has moved by {moved:.0%} from that of {title}: "
            f'"{most}" is {now.share(most):.0%}, and was {before.share(most):.0%}.'
        )
    fall = before.confidence - now.confidence if now.model == before.model else 0
    if fall > _CONFIDENCE_FALL + _CONFIDENCE_NOISE * spread:
        found.append(
            f"Mean confidence is {now.confidence:.0%}, and was {before.confidence:.0%} in {title}."
        )
    return found

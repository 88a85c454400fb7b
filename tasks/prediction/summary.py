"""Running statistics over prediction rows."""

from collections import Counter
from collections.abc import Iterable, Iterator

from pixkiln.model_zoo.card import DECISIONS
from pixkiln.tasks.prediction.drift import ClassDistribution
from pixkiln.tasks.prediction.labelling import most_uncertain
from pixkiln.tasks.prediction.rows import PredictResult, Row

_MAX_FAILURES = 20


class RowStats:
    """`counts`, `versions` and `failures` cover all rows; the rest, those of flow run `run`."""

    def __init__(self, run: str) -> None:
        self.counts: Counter[str] = Counter()
        """The number of rows that are `ok`, `ignored` and `failed`."""
        self.versions: Counter[str] = Counter()
        """The number of `ok` rows for each version of the model."""
        self.failures: list[Row] = []
        """A few of the failed rows. Those of this run come first."""
        self.uncertain: list[Row] = []
        """The rows from which the images to label are chosen."""
        self._run = run
        self._label_counts: Counter[str] = Counter()
        self._decision_counts: Counter[str] = Counter()
        self._confidence_sum = 0.0

    def add(self, rows: list[Row]) -> None:
        ok_rows = [row for row in rows if row.status == "ok"]
        failed_rows = [row for row in rows if row.status not in ("ok", "ignored")]
        ignored = len(rows) - len(ok_rows) - len(failed_rows)
        self.counts.update(ok=len(ok_rows), ignored=ignored, failed=len(failed_rows))
        self.versions.update(row.model_version for row in ok_rows)
        failures = sorted(self.failures + failed_rows, key=lambda row: row.run != self._run)
        self.failures = failures[:_MAX_FAILURES]

        new_rows = [row for row in ok_rows if row.run == self._run]
        self._label_counts.update(row.label or "" for row in new_rows)
        self._decision_counts.update(row.decision for row in new_rows if row.decision)
        self._confidence_sum += sum(map(_confidence, new_rows))
        self.uncertain = most_uncertain(self.uncertain + new_rows)

    def add_and_filter(self, parts: Iterable[list[Row]]) -> Iterator[Row]:
        """Add each part's rows, and yield those that users see: all but the ignored ones."""
        for rows in parts:
            self.add(rows)
            yield from (row for row in rows if row.status != "ignored")

    def result(self, model_version: str) -> PredictResult:
        """The result of a run that reused no row."""
        return PredictResult(
            listed=self.counts.total(),
            scored=self.counts["ok"],
            ignored=self.counts["ignored"],
            failed=self.counts["failed"],
            model_version=model_version,
            versions=dict(self.versions),
            decisions=self.decisions(),
        )

    def decisions(self) -> dict[str, int]:
        """The count of each decision in this run. Empty if it made none."""
        if not self._decision_counts:
            return {}
        return {decision: self._decision_counts[decision] for decision in DECISIONS}

    def class_distribution(self, model_key: str) -> ClassDistribution | None:
        """The distribution of the images that this run scored, or None if it scored none."""
        count = self._label_counts.total()
        if not count:
            return None
        return ClassDistribution(
            model=model_key,
            labels=dict(self._label_counts),
            confidence=self._confidence_sum / count,
            decisions=self.decisions(),
        )


def _confidence(row: Row) -> float:
    return row.confidence or 0.0

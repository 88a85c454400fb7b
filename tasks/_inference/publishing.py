"""Merging the parts into the output, and clearing away what no run needs any more."""

import logging
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path

from pixkiln.model_zoo._atomic import remove_drafts
from pixkiln.model_zoo._errors import InputError, PixkilnError
from pixkiln.tasks._inference.output import MARKER, Index, Output
from pixkiln.tasks._inference.parts import Part, list_parts, read_part
from pixkiln.tasks._inference.planning import PredictionPlan
from pixkiln.tasks._inference.rows import PredictResult, Row
from pixkiln.tasks._inference.summary import ClassDistribution, RowStats, drift, mix_on_test_split
from pixkiln.tasks._inference.tables import write_rows
from pixkiln.tasks._storage import store
from pixkiln.tasks._storage.paths import is_s3
from pixkiln.tasks._system.home import fingerprint
from pixkiln.tasks._system.text import write_csv

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class PredictionReport:
    result: PredictResult
    mixes: dict[str, ClassDistribution]
    """This run's first, then those to compare it with, by title. Empty if nothing was new."""
    least_sure: list[Row]
    older_rows: int
    """Rows that are kept from other versions of the model."""


def publish(work: PredictionPlan) -> PredictionReport:
    output, model = work.output, work.model
    new = {part.stretch: part for part in list_parts(output) if part.attempt == work.attempt}
    index = output.index_of(work.attempt)
    parts = [part or new[stretch] for stretch, part in work.stretches]
    tally, stamps = RowStats(index.run), output.stamps()
    if (index.parts, index.stamps) != (fingerprint(parts), stamps):
        rows = tally.passing(_read(work, parts))
        if (first := next(rows, None)) is None:
            raise InputError(f"There is no image among the {work.listed:,} file(s) listed.")
        _keep_edits(output, index, stamps)
        write_rows(output, chain([first], rows))
        output.index_of(work.attempt)
        index.parts, index.stamps = fingerprint(parts), output.stamps()
        index.counts, index.versions = dict(tally.counts), dict(tally.versions)

    mixes, to_label = {}, None
    if mix := tally.mix(model.key):
        others = {
            "the test split": mix_on_test_split(model.folder, model.key),
            "the last run": ClassDistribution(**index.last_mix) if index.last_mix else None,
        }
        mixes = {"this run": mix} | {title: other for title, other in others.items() if other}
        index.last_mix, to_label = asdict(mix), _write_to_label(work, tally.least_sure)
    output.write_index(index)
    _clear_away(output, parts)
    scored = mix.count if mix else 0
    result = PredictResult(
        listed=work.listed,
        scored=scored,
        reused=index.counts["ok"] - scored,
        ignored=index.counts["ignored"],
        failed=index.counts["failed"],
        model_version=model.version,
        output=output.location,
        # Not `scored`, which includes what an earlier start of this run did in its own time.
        images_per_second=min(scored, work.waiting) / (time.time() - work.began) or None,
        drift=tuple(
            line
            for t, other in mixes.items()
            if mix and other is not mix
            for line in drift(mix, other, t)
        ),
        to_label=to_label,
    )
    older = index.counts["ok"] - index.versions.get(model.version, 0)
    return PredictionReport(
        result=result, mixes=mixes, least_sure=tally.least_sure, older_rows=older
    )


def _read(work: PredictionPlan, parts: list[Part]) -> Iterator[list[Row]]:
    for part in parts:
        if (rows := read_part(work.output, part)) is None:
            work.output.index_of(work.attempt)
            store.remove(work.output.parts, [part.name])
            raise PixkilnError(f"{work.output.parts}/{part.name} was damaged. Run it again.")
        yield rows


def _keep_edits(output: Output, index: Index, stamps: dict[str, str]) -> None:
    for location, stamp in stamps.items():
        name = location.rpartition("/")[2]
        if stamp != index.stamps.get(location) and name != MARKER:
            kept = f"{output.sidecar}/changed-{time.strftime('%Y%m%d-%H%M%S')}-{name}"
            store.copy(location, kept)
            log.warning(f"{location} is not as the last run left it. That copy is now {kept}.")


def _write_to_label(work: PredictionPlan, rows: list[Row]) -> str:
    """Under a new name each time, since somebody may be filling in the last one."""
    location = f"{work.output.sidecar}/to-label-{time.strftime('%Y%m%d')}-{work.attempt}.csv"
    cells = ((row.path, "", row.label, row.confidence) for row in rows)
    with store.writing(location) as draft:
        write_csv(draft, ("path", "label", "guess", "confidence"), cells)
    return location


def _clear_away(output: Output, parts: list[Part]) -> None:
    store.remove(output.todo, store.names_in(output.todo))
    store.remove(output.parts, (part.name for part in set(list_parts(output)) - set(parts)))
    if not is_s3(output.location):
        for folder in (output.sidecar, output.parts, output.todo):
            remove_drafts(Path(folder))

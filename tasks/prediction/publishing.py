"""Merging the parts into the output, or appending them, and removing what no later run needs."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from pixkiln.model_zoo.atomic import remove_temporary_files
from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.tasks.prediction.drift import ClassDistribution, detect_drift, read_test_distribution
from pixkiln.tasks.prediction.dropped_rows import (
    DroppedRows,
    remove_receipts,
    save_dropped_rows,
    unique_name,
)
from pixkiln.tasks.prediction.history import History
from pixkiln.tasks.prediction.labelling import choose_to_label, write_label_files
from pixkiln.tasks.prediction.output import SUCCESS_FILE, DamagedSidecarError, Index, Output
from pixkiln.tasks.prediction.parts import (
    Part,
    extend_table,
    folder_file_name,
    list_parts,
    read_part,
    require_part,
    write_folder,
    write_rows,
    write_table,
)
from pixkiln.tasks.prediction.pending import pending_by_shard, remove_pending_chunks
from pixkiln.tasks.prediction.planning import PredictionPlan, plan_prediction
from pixkiln.tasks.prediction.rows import TEMPORARY_ERRORS, PredictResult, Row
from pixkiln.tasks.prediction.scoring import score_pending
from pixkiln.tasks.prediction.summary import RowStats
from pixkiln.tasks.registry.references import ResolvedModel
from pixkiln.tasks.runtime.home import fingerprint
from pixkiln.tasks.storage import store
from pixkiln.tasks.storage.base import is_s3

log = logging.getLogger(__name__)

_BLOCK_BYTES = 2**20


@dataclass(frozen=True, kw_only=True)
class PredictionReport:
    result: PredictResult
    model_name: str
    """Without a version, for an output that has rows of several."""
    distributions: dict[str, ClassDistribution]
    """By title: this run's first, and then its baselines. Empty if the run scored no image."""
    to_label: list[Row]
    failures: dict[str, str]
    """The error of a few of the failed files, by path."""


def publish(plan: PredictionPlan) -> PredictionReport:
    """Write the output once every chunk has a part. An output that is up to date is not touched."""
    output = plan.output
    index = output.require_attempt(plan.attempt)
    parts = _parts_to_publish(plan)
    stats = RowStats(index.run)  # It stays empty if nothing has changed.
    if plan.params.append:
        stale_parts, dropped = [], DroppedRows(0, (), has_damaged_parts=False)
        _append(plan, parts, index, stats)
    else:
        stale_parts = sorted(set(list_parts(output)) - set(parts))
        dropped = _replace(plan, parts, stale_parts, index, stats)

    distributions = {}
    drift = []
    to_label = choose_to_label(stats.uncertain)
    label_table = label_studio_tasks = None
    distribution = stats.class_distribution(plan.model.key)
    if distribution:
        baselines = _drift_baselines(plan.model, index)
        distributions = {"this run": distribution, **baselines}
        for title, baseline in baselines.items():
            drift += detect_drift(distribution, baseline, title)
        index.last_mix = distribution
        # Each attempt uses new names, because somebody may still be filling in the last files.
        stem = f"{output.sidecar}/to-label-{time.strftime('%Y%m%d')}-{plan.attempt}"
        label_table, label_studio_tasks = write_label_files(stem, to_label, plan.model)
    output.write_index(index)
    _clean_sidecar(output, stale_parts)

    scored = distribution.count if distribution else 0
    ignored, failed = index.counts["ignored"], index.counts["failed"]
    # A retry also counts what its earlier attempts appended, whose files may be gone.
    listed = max(plan.listed, scored + ignored + failed)
    result = PredictResult(
        listed=listed,
        scored=scored,
        reused=listed - scored - ignored - failed,
        ignored=ignored,
        failed=failed,
        decisions=stats.decisions(),
        dropped=dropped.total,
        dropped_files=dropped.locations,
        model_version=plan.model.version,
        versions=index.versions,
        output=output.location,
        images_per_second=_images_per_second(plan, scored),
        drift=tuple(drift),
        to_label=label_table,
        label_studio_tasks=label_studio_tasks,
    )
    return PredictionReport(
        result=result,
        model_name=plan.model.name or plan.model.title,
        distributions=distributions,
        to_label=to_label,
        failures=index.failures,
    )


def check_any_image_scored(report: PredictionReport) -> None:
    """Fail if the output has only error rows, whether they are from this run or an earlier one."""
    result = report.result
    if result.scored or result.reused or not result.failed:
        return
    path, error = next(iter(report.failures.items()))
    raise PixkilnError(
        f"No image could be scored: all {result.failed:,} failed, such as {path}: {error}. "
        f"The reason for each is in {result.output}."
    )


def _parts_to_publish(plan: PredictionPlan) -> list[Part]:
    new_parts = {
        part.chunk_digest: part for part in list_parts(plan.output) if part.attempt == plan.attempt
    }
    parts = []
    for chunk in plan.chunks:
        part = chunk.reused_part or new_parts.get(chunk.digest)
        if part is None:
            raise DamagedSidecarError(f"A chunk in {plan.output.sidecar}")
        parts.append(part)
    return parts


def _append(plan: PredictionPlan, parts: list[Part], index: Index, stats: RowStats) -> None:
    """Move the parts into the history, and publish its new rows. `stats` gets this run's."""
    output = plan.output
    stats.counts.update(ok=0, ignored=plan.ignored, failed=0)
    for part in parts:  # These rows are not in the history, or are there from an earlier night.
        rows = require_part(output, part)
        stats.add([row for row in rows if row.status in ("ignored", *TEMPORARY_ERRORS)])
    history = History(output, per_model=plan.params.rescore)
    history.add_parts(parts)
    for number in range(index.appended, history.batches):
        for rows in history.read_batch(number):
            own_rows = (row for row in rows if row.run == index.run)
            stats.add([row for row in own_rows if row.status not in TEMPORARY_ERRORS])

    output.require_attempt(plan.attempt)
    _publish_history(output, history, index)
    output.require_attempt(plan.attempt)
    index.appended, index.parts, index.part_names = history.batches, "", []
    index.stamps = output.published_stamps()
    _describe_rows(index, stats)


def _publish_history(output: Output, history: History, index: Index) -> None:
    """Add the new batches. Write again only a file that is not as the last run left it."""
    stamps = output.published_stamps()
    is_unchanged = bool(index.appended) and stamps == index.stamps
    if is_unchanged and index.appended == history.batches:
        return
    backups = _back_up_unless_reproducible(output, index, has_lost_parts=False)

    def rows_unless_published(number: int) -> Iterator[Row] | None:
        location = f"{output.location}/{folder_file_name(number)}"
        is_intact = location in stamps and stamps[location] == index.stamps.get(location)
        return None if is_intact and number < index.appended else history.rows([number])

    if not output.suffix:
        write_folder(output, map(rows_unless_published, range(history.batches)))
    elif is_unchanged:
        new_rows = history.rows(range(index.appended, history.batches))
        extend_table(output.location, output.suffix, new_rows)
    else:
        write_table(output.location, output.suffix, history.rows(range(history.batches)))
    for backup in backups:  # After a kill, a restore or a chmod, it holds nothing of its own.
        if _starts_with(backup.original, backup.location):
            store.remove(output.sidecar, [backup.location.rpartition("/")[2]])
        else:
            log.warning(backup.warning)


def _starts_with(location: str, start: str) -> bool:
    files = [store.describe_file(each, "") for each in (location, start)]
    if files[0].size < files[1].size or not files[0].stamp:
        return False
    with store.open_file(files[0]) as whole, store.open_file(files[1]) as part:
        blocks = iter(lambda: part.read(_BLOCK_BYTES), b"")
        return all(whole.read(len(block)) == block for block in blocks)


def _replace(
    plan: PredictionPlan, parts: list[Part], stale_parts: list[Part], index: Index, stats: RowStats
) -> DroppedRows:
    """Make the output list exactly the rows of `parts`."""
    output = plan.output
    if _is_up_to_date(output, parts, index):
        # A killed run may have scored files that are gone since.
        dropped = save_dropped_rows(output, stale_parts, parts, plan.attempt)
        if not index.describes_rows():
            for part in parts:
                stats.add(require_part(output, part))
            _describe_rows(index, stats)
    else:
        dropped = _update_output(plan, parts, stale_parts, index, stats)
    index.part_names = [part.name for part in parts]
    return dropped


def _is_up_to_date(output: Output, parts: list[Part], index: Index) -> bool:
    return index.parts == fingerprint(parts) and index.stamps == output.published_stamps()


def _update_output(
    plan: PredictionPlan, parts: list[Part], stale_parts: list[Part], index: Index, stats: RowStats
) -> DroppedRows:
    """Merge the parts into the output, add their rows to `stats`, and record that in `index`."""
    output = plan.output
    rows = stats.add_and_filter(require_part(output, part) for part in parts)
    first_row = next(rows, None)
    if first_row is None:
        raise InputError(f"There is no image among the {plan.listed:,} file(s) listed.")
    dropped = save_dropped_rows(output, stale_parts, parts, plan.attempt)
    has_lost_parts = plan.has_lost_parts or dropped.has_damaged_parts
    for backup in _back_up_unless_reproducible(output, index, has_lost_parts=has_lost_parts):
        log.warning(backup.warning)
    write_rows(output, chain([first_row], rows))
    output.require_attempt(plan.attempt)

    index.parts = fingerprint(parts)
    index.stamps = output.published_stamps()
    _describe_rows(index, stats)
    return dropped


def _describe_rows(index: Index, stats: RowStats) -> None:
    index.counts = dict(stats.counts)
    index.versions = dict(stats.versions)
    index.failures = {row.path: row.error or "" for row in stats.failures}


class _Backup(NamedTuple):
    original: str
    location: str
    warning: str


def _back_up_unless_reproducible(
    output: Output, index: Index, *, has_lost_parts: bool
) -> list[_Backup]:
    """Copy each published file that may hold something which the sidecar does not."""
    backups = []
    for location, stamp in output.published_stamps().items():
        name = location.rpartition("/")[2]
        if name == SUCCESS_FILE:
            continue
        if has_lost_parts or not index.stamps:
            reason = f"pixkiln has no complete record of what it wrote to {location}."
        elif stamp != index.stamps.get(location):
            reason = f"{location} was changed after the last complete run."
        else:
            continue
        backup = f"{output.sidecar}/{unique_name('changed')}-{name}"
        store.copy(location, backup)
        backups.append(_Backup(location, backup, f"{reason} A backup is in {backup}."))
    return backups


def _drift_baselines(model: ResolvedModel, index: Index) -> dict[str, ClassDistribution]:
    """The class distributions that this run's is compared with, by title."""
    baselines = {}
    test_distribution = read_test_distribution(model.folder, model.key)
    if test_distribution:
        baselines["the test split"] = test_distribution
    if index.last_mix:
        baselines["the last run"] = index.last_mix
    return baselines


def _clean_sidecar(output: Output, stale_parts: list[Part]) -> None:
    """A part that a late shard has written since `stale_parts` were saved is left for next time."""
    remove_pending_chunks(output)
    store.remove(output.parts, [part.name for part in stale_parts])
    remove_receipts(output)
    if not is_s3(output.location):
        inner_folders = output.parts, output.pending, output.receipts, output.history
        for folder in (output.sidecar, *inner_folders):
            remove_temporary_files(Path(folder))


def _images_per_second(plan: PredictionPlan, scored: int) -> float | None:
    # `scored` includes the images of this run's earlier attempts, whose time is not counted here.
    scored_by_this_attempt = min(scored, plan.waiting)
    if not scored_by_this_attempt:
        return None
    return scored_by_this_attempt / (time.time() - plan.started_at)


def publish_with_repair(plan: PredictionPlan) -> PredictionReport:
    """Damage shows only now, since planning opens no unchanged part. It is repaired once."""
    try:
        return publish(plan)
    except DamagedSidecarError:
        return publish(_repair(plan))


def _repair(plan: PredictionPlan) -> PredictionPlan:
    """Plan the same attempt again without the damaged parts, and score what that leaves."""
    output = plan.output
    output.require_attempt(plan.attempt)  # A later run may have removed the parts.
    _remove_damaged_parts(output)
    new_plan = plan_prediction(output, plan.model, plan.params, plan.limits)
    log.warning(f"{output.sidecar} was damaged, so {new_plan.waiting:,} file(s) are scored again.")
    score_pending(new_plan, pending_by_shard(output, plan.attempt).values())
    return replace(
        new_plan,
        waiting=plan.waiting + new_plan.waiting,
        has_lost_parts=plan.has_lost_parts or new_plan.has_lost_parts,
        started_at=plan.started_at,
    )


def _remove_damaged_parts(output: Output) -> None:
    damaged_parts = [part for part in list_parts(output) if read_part(output, part) is None]
    store.remove(output.parts, [part.name for part in damaged_parts])

"""The steps that label many images."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from filelock import Timeout
from prefect.runtime import flow_run

from pixkiln.tasks._home import fingerprint, home, lock
from pixkiln.tasks._models import references
from pixkiln.tasks._models.references import ResolvedModel
from pixkiln.tasks._parameters import PredictParameters
from pixkiln.tasks._predictions.listing import open_sources
from pixkiln.tasks._predictions.output import Index, Output, TakenOverError
from pixkiln.tasks._predictions.planning import Work, plan
from pixkiln.tasks._predictions.publishing import publish
from pixkiln.tasks._predictions.rows import PredictResult, Row
from pixkiln.tasks._predictions.scorer import Scorer
from pixkiln.tasks._predictions.summary import Tally
from pixkiln.tasks._predictions.todo import left_by_shard, work_through
from pixkiln.tasks._progress import progress
from pixkiln.tasks._reports.events import announce
from pixkiln.tasks._reports.predictions import publish_predictions
from pixkiln.tasks._settings import load_settings
from pixkiln.tasks._shards import Shards
from pixkiln.tasks._steps import log, step

_PINS_KEPT = 50


@contextmanager
def claim_output(given: PredictParameters) -> Iterator[Output]:
    """Check the sources and the output, and hold it. The other prediction steps go inside."""
    output = Output(given.output or str(home() / "predictions" / f"{flow_run.id}.csv"))
    open_sources(given.images)
    output.check()
    held = lock(f"output-{fingerprint(output.location)[:16]}")
    try:
        held.acquire(blocking=False)
    except Timeout:
        log.info(f"Waiting: another run is writing {output.location}.")
        held.acquire()
    try:
        yield output
    finally:
        held.release()


@step
def pin_model(output: Output, given: PredictParameters) -> ResolvedModel:
    """Resolve the model once for this flow run. A retry keeps it, wherever the alias has gone."""
    index, run = output.read_index() or Index(), flow_run.id or uuid.uuid4().hex
    model = references.resolve(index.pins.get(run, given.model), given.weights)
    index.attempt, index.run = uuid.uuid4().hex[:8], run
    index.pins = dict([*index.pins.items(), (run, model.title)][-_PINS_KEPT:])
    output.write_index(index)
    output.attempt = index.attempt
    log.info(f"Using {model.title}.")
    return model


@step
def list_images(output: Output, model: ResolvedModel, given: PredictParameters) -> Work:
    """List the sources, and find what the output does not have yet."""
    work = plan(output, output.attempt, model, given, load_settings().limits)
    log.info(f"Listed {work.listed:,} files; {work.waiting:,} of them have no row to reuse.")
    return work


@step
def score_images(work: Work, given: PredictParameters) -> None:
    """Score the first shard here and the others on the pool, taking over any that lags."""
    if not work.waiting:
        return
    settings, done = load_settings(), 0
    run = work.output.index_of(work.attempt).run
    scorer = Scorer(work.model, given.top_k, settings.limits, run)
    with (
        Shards(work, given, settings.jobs) as shards,
        progress("Scored here", work.waiting, "files") as report,
    ):

        def on_part(rows: list[Row]) -> None:
            nonlocal done
            report(done := done + len(rows))
            shards.watch()

        for todos in shards.own_work():
            work_through(work.output, todos, scorer, on_part)


@step
def score_shard(given: PredictParameters) -> PredictResult:
    """Score what is left of one shard of another run."""
    attempt, _, number = str(given.shard).partition("/")
    output, model = Output(str(given.output)), references.resolve(given.model, given.weights)
    open_sources(given.images)  # Or a worker that cannot see them would write only errors.
    tally = Tally("")
    with suppress(TakenOverError):
        scorer = Scorer(model, given.top_k, load_settings().limits, output.index_of(attempt).run)
        work_through(output, left_by_shard(output, attempt).get(int(number), []), scorer, tally.add)
    log.info(f"Shard {number} scored {tally.counts['ok']:,} images.")
    return tally.result(model.version)


@step
def write_predictions(work: Work) -> PredictResult:
    """Merge the parts into the output, and report on the new rows."""
    report = publish(work)
    r = report.result
    log.info(
        f"Of {r.listed:,} files, {r.scored:,} were scored, {r.reused:,} reused, {r.ignored:,} "
        f"ignored and {r.failed:,} failed. The rows are in {r.output}."
    )
    if report.older_rows:
        log.warning(
            f"{report.older_rows:,} rows are from other versions than {r.model_version}. "
            "Set rescore to score those images again."
        )
    for line in r.drift:
        log.warning(f"Drift. {line}")
    if r.drift:
        announce("drifted", work.model.name or r.model_version, r.model_version, " ".join(r.drift))
    publish_predictions(report, work.model.title)
    return r

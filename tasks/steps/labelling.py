"""The steps that work on a model's label store."""

from pixkiln.tasks.config.label_parameters import (
    AddLabelsParameters,
    ListLabelsParameters,
    PullLabelsParameters,
    PushLabelsParameters,
    SampleLabelsParameters,
    UndoLabelsParameters,
)
from pixkiln.tasks.labels import listing, sampling, sources, studio_pull, studio_push
from pixkiln.tasks.labels.adding import AddLabelsResult
from pixkiln.tasks.labels.store import LabelStore
from pixkiln.tasks.orchestration.label_events import announce_labels
from pixkiln.tasks.orchestration.runs import publish_page, show_headline
from pixkiln.tasks.orchestration.steps import log, step
from pixkiln.tasks.reports.pages import escape_markdown, table

_MAX_LABELS_SHOWN = 200


@step
def store_labels(params: AddLabelsParameters) -> AddLabelsResult:
    """Add the source's labels, and start the retraining if they are enough."""
    result = sources.add_source(params)
    _show(result.summary)
    announce_labels(params.name)
    return result


@step
def show_labels(params: ListLabelsParameters) -> listing.ListLabelsResult:
    """Publish the newest labels on the run's page."""
    result = listing.list_labels(params.name, params.image)
    header, *rows = result.table()
    shown = rows[-_MAX_LABELS_SHOWN:]
    _show(f"The last {len(shown):,} of {len(rows):,} labels.", table(header, shown))
    return result


@step
def withdraw_batch(params: UndoLabelsParameters) -> int:
    """Returns how many labels the batch has."""
    batch = LabelStore(params.name).withdraw(params.batch, params.by or "")
    _show(listing.describe_withdrawal(params.name, batch))
    return len(batch.labels)


@step
def sample_predictions(params: SampleLabelsParameters) -> sampling.SampleLabelsResult:
    """Draw the sample, keep it in the store, and write its table."""
    result = sampling.draw_sample(params)
    _show(result.summary)
    return result


@step
def push_tasks(params: PushLabelsParameters) -> studio_push.PushLabelsResult:
    """Upload the images that the project lacks, and make their tasks."""
    result = studio_push.push_labels(params)
    _show(result.summary)
    return result


@step
def pull_annotations(params: PullLabelsParameters) -> studio_pull.PullLabelsResult:
    """Add the annotations, and start the retraining if they are enough."""
    result = studio_pull.pull_labels(params)
    _show(result.summary)
    announce_labels(params.name)
    return result


def _show(summary: str, *blocks: str) -> None:
    log.info(summary)
    show_headline(summary)
    publish_page("labels", escape_markdown(summary), *blocks, description=escape_markdown(summary))

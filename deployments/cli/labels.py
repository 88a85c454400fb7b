"""The commands that work on a model's label store. They need no Prefect server."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from typing import Any

from cyclopts import App

from pixkiln.deployments.cli.options import Json, flags_from, format_columns, show
from pixkiln.tasks.config.documents import validate_model
from pixkiln.tasks.config.label_parameters import (
    AddLabelsParameters,
    ListLabelsParameters,
    PullLabelsParameters,
    PushLabelsParameters,
    SampleLabelsParameters,
    UndoLabelsParameters,
)


@flags_from(AddLabelsParameters, positional=2)
def add(*, json: Json = False, **values: Any) -> None:
    """Store labels with copies of their images. Every later training of the model uses them.

    Examples:
      pixkiln labels add tiles corrections.csv --by $USER
      pixkiln labels add tiles ./sorted --by $USER --new-class chipped
    """
    params = validate_model(AddLabelsParameters, values)
    with _connected() as has_prefect:
        # These import numpy and httpx.
        from pixkiln.tasks.data.formats.fetch import absolute_dataset, absolute_image_folder
        from pixkiln.tasks.labels.sources import add_source

        if params.image_folder:
            folder = absolute_image_folder(params.image_folder, absolute_dataset(params.source))
            params = params.model_copy(update={"image_folder": folder})
        result = add_source(params)
        if has_prefect:
            from pixkiln.tasks.orchestration.label_events import announce_labels  # Imports Prefect.

            announce_labels(params.name)
    show(json, asdict(result), result.summary, *_audit_summary(params.name, result.audit))


def _audit_summary(name: str, sample: str | None) -> list[str]:
    from pixkiln.tasks.labels.audit import latest_audit  # Imports numpy.
    from pixkiln.tasks.registry.registry import Registry

    champion = Registry().find(name, "champion") if sample else None
    audit = latest_audit(champion) if champion else None
    return [audit.summary] if audit and audit.sample == sample else []


@flags_from(ListLabelsParameters, positional=2)
def list_(*, json: Json = False, **values: Any) -> None:
    """Show who gave which label and when, oldest first.

    Examples:
      pixkiln labels list tiles
      pixkiln labels list tiles inbox/0412.jpg
    """
    params = validate_model(ListLabelsParameters, values)
    with _connected():
        from pixkiln.tasks.labels.listing import list_labels  # Imports numpy.

        result = list_labels(params.name, params.image)
    lines = format_columns(result.table()) if result.labels and not json else ["No labels."]
    show(json, vars(result), *lines)


@flags_from(UndoLabelsParameters, positional=2)
def undo(*, json: Json = False, **values: Any) -> None:
    """Withdraw a batch of labels, and keep its record. Each image gets its earlier label back.

    Example:
      pixkiln labels undo tiles 7-b3fa2c1d9
    """
    params = validate_model(UndoLabelsParameters, values)
    with _connected():
        # These import numpy.
        from pixkiln.tasks.labels.listing import describe_withdrawal
        from pixkiln.tasks.labels.store import LabelStore
        from pixkiln.tasks.registry.champions import login_name

        batch = LabelStore(params.name).withdraw(params.batch, params.by or login_name())
    record = {"name": params.name, "batch": batch.id, "withdrawn": len(batch.labels)}
    show(json, record, describe_withdrawal(params.name, batch))


@flags_from(SampleLabelsParameters, positional=2)
def sample(*, json: Json = False, **values: Any) -> None:
    """Draw a uniform random sample of a prediction output, to be labelled for an audit.

    Example:
      pixkiln labels sample tiles predictions.csv --size 100 --output audit.csv
    """
    params = validate_model(SampleLabelsParameters, values)
    with _connected():
        from pixkiln.tasks.labels.sampling import draw_sample  # Imports numpy.

        result = draw_sample(params)
    show(json, asdict(result), result.summary)


@flags_from(PushLabelsParameters, positional=2)
def push(*, json: Json = False, **values: Any) -> None:
    """Send the images that need review, or an audit's sample, to Label Studio.

    Examples:
      pixkiln labels push tiles predictions.csv
      pixkiln labels push tiles audit.csv
    """
    params = validate_model(PushLabelsParameters, values)
    with _connected():
        from pixkiln.tasks.labels.studio_push import push_labels  # Imports numpy.

        result = push_labels(params)
    show(json, asdict(result), result.summary)


@flags_from(PullLabelsParameters, positional=1)
def pull(*, json: Json = False, **values: Any) -> None:
    """Store the new and changed annotations from Label Studio.

    Example:
      pixkiln labels pull tiles
    """
    params = validate_model(PullLabelsParameters, values)
    with _connected() as has_prefect:
        from pixkiln.tasks.labels.studio_pull import pull_labels  # Imports numpy.

        result = pull_labels(params)
        if has_prefect:
            from pixkiln.tasks.orchestration.label_events import announce_labels  # Imports Prefect.

            announce_labels(params.name)
    show(json, asdict(result), result.summary, *_audit_summary(params.name, result.audit))


@contextmanager
def _connected() -> Iterator[bool]:
    """Yields whether there is a Prefect server."""
    from pixkiln.deployments.stack.connect import use_servers  # Imports psutil.

    with redirect_stdout(sys.stderr):
        yield use_servers()


list_.__name__ = "list"
COMMANDS: tuple[Callable[..., object], ...] = (add, list_, undo, sample, push, pull)

labels = App(name="labels", help="Keep a model's corrections, and audit its predictions.")
for _position, _command in enumerate(COMMANDS):
    labels.command(_command, sort_key=_position)

"""A model's label store. To Prefect these are one flow, so they deploy as labels/add and so on."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from prefect import Flow

from pixkiln.tasks.config.label_parameters import (
    AddLabelsParameters,
    ListLabelsParameters,
    OfModel,
    PullLabelsParameters,
    PushLabelsParameters,
    SampleLabelsParameters,
    UndoLabelsParameters,
)
from pixkiln.tasks.labels.adding import AddLabelsResult
from pixkiln.tasks.labels.listing import ListLabelsResult
from pixkiln.tasks.labels.sampling import SampleLabelsResult
from pixkiln.tasks.labels.studio_pull import PullLabelsResult
from pixkiln.tasks.labels.studio_push import PushLabelsResult
from pixkiln.tasks.orchestration.flat_flow import flat_flow
from pixkiln.tasks.steps import labelling

__all__ = [
    "AddLabelsResult",
    "ListLabelsResult",
    "PullLabelsResult",
    "PushLabelsResult",
    "SampleLabelsResult",
]

P = ParamSpec("P")
Params = TypeVar("Params", bound=OfModel)
R = TypeVar("R")


def labels_flow(parameters: Callable[P, Params]) -> Callable[[Callable[[Params], R]], Flow[P, R]]:
    def decorate(body: Callable[[Params], R]) -> Flow[P, R]:
        return flat_flow(parameters, lambda params: params.name)(body).with_options(name="labels")

    return decorate


@labels_flow(AddLabelsParameters)
def add_labels(params: AddLabelsParameters) -> AddLabelsResult:
    """Store labels with copies of their images. Every later training of the model uses them."""
    return labelling.store_labels(params)


@labels_flow(ListLabelsParameters)
def list_labels(params: ListLabelsParameters) -> ListLabelsResult:
    """Show who gave which label and when, oldest first."""
    return labelling.show_labels(params)


@labels_flow(UndoLabelsParameters)
def undo_labels(params: UndoLabelsParameters) -> int:
    """Withdraw a batch of labels, keep its record, and return how many labels it has."""
    return labelling.withdraw_batch(params)


@labels_flow(SampleLabelsParameters)
def sample_labels(params: SampleLabelsParameters) -> SampleLabelsResult:
    """Draw a uniform random sample of a prediction output, to be labelled for an audit."""
    return labelling.sample_predictions(params)


@labels_flow(PushLabelsParameters)
def push_labels(params: PushLabelsParameters) -> PushLabelsResult:
    """Send the images that need review, or an audit's sample, to Label Studio."""
    return labelling.push_tasks(params)


@labels_flow(PullLabelsParameters)
def pull_labels(params: PullLabelsParameters) -> PullLabelsResult:
    """Store the new and changed annotations from Label Studio."""
    return labelling.pull_annotations(params)

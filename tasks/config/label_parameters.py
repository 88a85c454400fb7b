"""The parameters of the commands and flows that work on a model's label store."""

from datetime import date
from typing import Annotated

from pydantic import Field, StringConstraints

from pixkiln.tasks.config import fields
from pixkiln.tasks.config.fields import Parameters
from pixkiln.tasks.config.parameters import ModelName
from pixkiln.tasks.config.specs import DatasetSpec

Person = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]


class OfModel(Parameters):
    name: ModelName
    """Name of the model."""


class AddLabelsParameters(OfModel):
    """The parameters of `pixkiln labels add`."""

    source: str
    """The labels: a table, a folder with a subfolder for each class, an archive or a labelling
    tool's export. Give a local path or an s3:// address."""
    by: Person
    """Who gave the labels."""
    new_class: list[str] | None = None
    """A class that the model does not have yet. Any other unknown class is taken for a typo."""
    representative: bool = False
    """No prediction influenced which images were labelled, so some may become test images. By
    default, new images are only trained on."""
    include: fields.Include = None
    exclude: fields.Exclude = None
    max_skipped: Annotated[float, Field(ge=0, le=1)] = 0.1
    """Add nothing if more than this fraction of the labels is unusable."""
    path_column: fields.PathColumn = None
    label_column: fields.LabelColumn = None
    split_column: fields.SplitColumn = None
    image_folder: fields.ImageFolder = None
    label_separator: fields.LabelSeparator = None
    multi_label: fields.MultiLabel = None
    label_from: fields.LabelFrom = None
    encoding: fields.Encoding = None

    def dataset_spec(self) -> DatasetSpec:
        return DatasetSpec(**self.model_dump(include=set(DatasetSpec.model_fields)))


class ListLabelsParameters(OfModel):
    """The parameters of `pixkiln labels list`."""

    image: str | None = None
    """List only this image's labels: its file, its SHA-256, or the path that it once had."""


class UndoLabelsParameters(OfModel):
    """The parameters of `pixkiln labels undo`."""

    batch: str
    """The batch to withdraw, as add, list or sample shows it."""
    by: Person | None = None
    """Who withdraws it. By default the user who runs the command."""


class SampleLabelsParameters(OfModel):
    """The parameters of `pixkiln labels sample`."""

    predictions: str
    """The output of a prediction run: a .csv, .jsonl or .parquet file, or a folder; local or
    s3://."""
    output: str
    """The .csv file to write. Copies of the images go into a folder beside it."""
    size: Annotated[int, Field(ge=1, le=100_000)] = 100
    """How many images to draw."""
    since: date | None = None
    """Draw only from the images that were scored on or after this day, as YYYY-MM-DD in UTC."""


class InLabelStudio(OfModel):
    project: Annotated[int, Field(ge=1)] | None = None
    """The number of a Label Studio project of your own. By default the model has one for reviews
    and one for audits, which the first push makes."""


class _Source(OfModel):
    source: str
    """A prediction output, for its images that were not accepted; a to-label table; or an audit's
    table or batch, which is pushed without predictions."""


class PushLabelsParameters(InLabelStudio, _Source):
    """The parameters of `pixkiln labels push`."""

    max_open: Annotated[int, Field(ge=1)] = 1000
    """Push only until the project has this many tasks without an annotation. An audit is always
    pushed whole."""
    since: date | None = None
    """Push only the images that were scored on or after this day, as YYYY-MM-DD in UTC."""


class PullLabelsParameters(InLabelStudio):
    """The parameters of `pixkiln labels pull`."""

    new_class: list[str] | None = None
    """A class that the model does not have yet. Any other unknown class is taken for a typo."""

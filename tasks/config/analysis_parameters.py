"""The parameters of the flows that examine a dataset or models, and register nothing."""

from typing import Annotated

from pydantic import Field

from pixkiln.model_zoo.recipes import Metric
from pixkiln.tasks.config import fields
from pixkiln.tasks.config.specs import DatasetSpec, ReadsDataset


class _Comparison(ReadsDataset):
    baseline: Annotated[str, Field(min_length=1)]
    """The model to compare with: NAME (its champion), NAME@alias, NAME/3, a URI or a folder."""
    candidate: Annotated[str, Field(min_length=1)]
    """The other model. A positive gain means that this one is better."""
    dataset: fields.Dataset
    metric: Metric = "accuracy"
    """The metric to compare. Its gain is reported with a 95% confidence interval."""
    output: str | None = None
    """Also write comparison.html, and differences.csv with each image on which the models differ,
    to this folder."""


class _Review(ReadsDataset):
    dataset: fields.Dataset
    output: str | None = None
    """The folder for review.html, suspects.csv, near_duplicates.csv and outliers.csv. By default
    a new one under PIXKILN_HOME."""
    model: str | None = None
    """The pretrained backbone that computes the images' features. By default dinov2_small."""
    weights: str | None = None
    """A state dict (.pth, .safetensors) for the backbone, instead of its pretrained weights."""
    image_size: Annotated[int, Field(ge=16, le=2048)] | None = None
    """The backbone's input size in pixels. Half the size takes a quarter of the time."""


# The fields of the last base class come first, in a form and in --help.
class CompareParameters(DatasetSpec, _Comparison):
    """The parameters of the compare flow."""


class ReviewParameters(DatasetSpec, _Review):
    """The parameters of the review flow."""


class ReproduceParameters(fields.Parameters):
    """The parameters of the reproduce flow."""

    model: Annotated[str, Field(min_length=1)]
    """The version to train again: NAME/3, NAME@alias, or NAME for its champion."""
    dataset: str | None = None
    """Another place to look for the version's images, if they have moved. Its labels are not
    used."""
    target: str | None = None
    """Where to train. By default where the version was trained, unless that was a rented server."""
    budget: Annotated[float, Field(gt=0)] | None = None
    """On Clore: the job's spending limit in US dollars."""


class StatusParameters(fields.Parameters):
    """The parameters of the status flow."""

    name: str | None = None
    """Show only this model. By default all are shown."""

"""The run parameters, each defined once.

The flows' forms, the command-line flags, config files and docs/reference.md are all generated from
these models. A field's docstring is its help text.
"""

import unicodedata
from dataclasses import fields
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from pixkiln.model_zoo.card import ANOMALY
from pixkiln.model_zoo.job import Strategy
from pixkiln.model_zoo.recipes import Metric, Optimizer, Precision, Schedule
from pixkiln.tasks.config.fields import (
    Dataset,
    Encoding,
    Exclude,
    ExtraDataset,
    GpuType,
    GroupBy,
    ImageFolder,
    Include,
    LabelColumn,
    LabelFrom,
    LabelSeparator,
    MaxPrice,
    MaxSkipped,
    MergeLabels,
    Model,
    MultiLabel,
    Parameters,
    PathColumn,
    SplitColumn,
    Spot,
    TutorialWeights,
    ValueRange,
    matching,
)
from pixkiln.tasks.config.specs import (
    DETECTOR,
    RECIPE_OVERRIDES,
    Augment,
    ModelSpec,
    ReadsDataset,
    read_target_recall,
)

MODEL_NAME = r"\w[\w .+-]{0,99}"
ModelName = Annotated[
    str, matching(MODEL_NAME, "a name such as waste-v2: up to 100 letters, digits, spaces, _ . + -")
]
_ONE_LINE = matching(r"[^\x00-\x1f\x7f]*", "one line of text")
_TEXT = matching(r"[^\x00-\x08\x0e-\x1f\x7f]*", "text without control characters")
_PROJECT = matching(
    r"[^/\\#?%:]{1,128}", "a name of up to 128 characters, without / # ? % : or a backslash"
)
_SHARD = matching(r"[0-9a-f]{8}/\d+", "no value: pixkiln sets this itself")
_MODEL_FIELDS = {field.name for field in fields(ModelSpec)} - {"overrides"}
_NOT_FOR_DETECTORS = (RECIPE_OVERRIDES - {"seed", "precision"}) | {
    *("recipe", "warm_start", "augment", "strategy", "deepspeed_config", "time_limit_minutes"),
}


def _job_id(length: int) -> Any:
    words = f"an id such as try-2: up to {length} Latin letters, digits, _ . -"
    return matching(rf"[A-Za-z0-9][A-Za-z0-9_.-]{{0,{length - 1}}}", words)


class InspectParameters(ReadsDataset):
    """The parameters of `pixkiln inspect`."""

    dataset: Dataset
    include: Include = None
    exclude: Exclude = None
    group_by: GroupBy = None
    max_skipped: MaxSkipped = 0.1
    path_column: PathColumn = None
    label_column: LabelColumn = None
    split_column: SplitColumn = None
    image_folder: ImageFolder = None
    label_separator: LabelSeparator = None
    multi_label: MultiLabel = None
    label_from: LabelFrom = None
    extra_dataset: ExtraDataset = None
    encoding: Encoding = None
    value_range: ValueRange = None
    merge_labels: MergeLabels = None
    manifest: str | None = None
    """Write each file's label, split, group, status and reason to this CSV file."""


class TrainParameters(ReadsDataset):
    """The parameters of the train flow. An unset parameter takes the recipe's value."""

    dataset: Dataset = "cifar10"
    name: ModelName | None = None
    """Name of the registered model. By default it is named after the dataset. If another dataset's
    model has that name, the parent folder's name is put in front."""
    recipe: str = "auto"
    """Training recipe: auto, probe, compact, tutorial, sprint, speedrun, resnet, finetune,
    last_blocks, convnet, local_features, or one from pixkiln.toml."""
    model: str | None = None
    """Network architecture: simple_cnn, sprint_net, speedrun_net, dinov2_small, dinov2_base, one
    from torchvision or timm, or your own."""
    epochs: Annotated[float, Field(gt=0, le=100_000)] | None = None
    """Passes over the training images. Fractions are allowed."""
    target: str = "local"
    """Where to train: local, clore, or a target from pixkiln.toml."""
    batch_size: Annotated[int, Field(ge=2)] | None = None
    """Global batch size: images per optimizer step, summed over all ranks."""
    lr: Annotated[float, Field(gt=0)] | None = None
    """Peak learning rate."""
    image_size: Annotated[int, Field(ge=16, le=2048)] | None = None
    """Images are resized to a square of this many pixels a side, without cropping."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    """Random seed for weight initialization, shuffling and augmentation."""
    pretrained: bool | None = None
    """Start from the network's pretrained weights."""
    weights: str | None = None
    """Start from a state dict (.pth, .safetensors), a model folder or a registered model."""
    warm_start: bool = False
    """Start from the champion's weights, if there is a champion. Classes are matched by name."""
    head_only: bool | None = None
    """Freeze the backbone and train only the last layer, on features that are computed once."""
    balance: bool | None = None
    """Class-balanced sampling: draw every class equally often."""
    augment: Augment = "standard"
    """Data augmentation. standard is the recipe's own. no_crop keeps the whole image in view.
    no_flip turns off horizontal flips. strong adds tighter crops and colour jitter."""
    optimizer: Optimizer | None = None
    """Optimizer. If you change it and leave lr unset, its own default learning rate is used."""
    schedule: Schedule | None = None
    """Learning-rate schedule. step halves the learning rate after each third of the run."""
    weight_decay: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The optimizer's weight decay."""
    precision: Precision | None = None
    """Floating-point precision. auto is mixed precision wherever that is faster and as accurate."""
    accumulation: Annotated[int, Field(ge=1)] | None = None
    """Gradient accumulation: split each rank's batch into this many micro-batches, to save
    memory."""
    metric: Metric | None = None
    """Metric for choosing the best epoch, early stopping and promotion. By default accuracy."""
    patience: Annotated[int, Field(ge=1)] | None = None
    """Early stopping: stop after this many epochs without a better validation score."""
    target_accuracy: Annotated[float, Field(gt=0, lt=1)] = 0.95
    """The accuracy that predictions marked accept should reach. It sets the confidence threshold.
    Changing only this needs no retraining."""
    target_recall: list[str] | None = None
    """CLASS=RECALL, such as crack=0.98, to miss at most 2% of the cracks. An image gets that label
    from a threshold that reaches this recall, at the cost of false alarms. Changing only this needs
    no retraining."""
    min_gain: Annotated[float, Field(ge=-1, le=1)] = 0.0
    """To be promoted, the metric must beat the champion's by more than its standard error, and by
    at least this much (0.01 is one point). Below zero, equal is enough: -0.01 promotes any model
    that is at most one point worse."""
    min_recall: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Promote only if every class has at least this recall."""
    no_promote: bool = False
    """Run an experiment: register the model and compare it with the champion, but never promote
    it."""
    require_approval: bool = False
    """A version that passes the promotion gate gets the alias pending, and becomes the champion
    only when a person approves it."""
    include: Include = None
    exclude: Exclude = None
    group_by: GroupBy = None
    max_skipped: MaxSkipped = 0.1
    path_column: PathColumn = None
    label_column: LabelColumn = None
    split_column: SplitColumn = None
    image_folder: ImageFolder = None
    label_separator: LabelSeparator = None
    multi_label: MultiLabel = None
    label_from: LabelFrom = None
    extra_dataset: ExtraDataset = None
    encoding: Encoding = None
    value_range: ValueRange = None
    merge_labels: MergeLabels = None
    skip_unchanged: bool = False
    """End as Skipped if the data, settings, resolved recipe and starting weights are the same as
    for the newest model version."""
    min_new_images: Annotated[int, Field(ge=0)] = 0
    """With skip_unchanged, also skip until this many images are new or relabelled."""
    budget: Annotated[float, Field(gt=0)] | None = None
    """On Clore: the job's spending limit in US dollars, including all its retries."""
    max_price: MaxPrice = None
    gpu_type: GpuType = None
    spot: Spot = None
    processes: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Training processes (ranks) per node. By default one per GPU, or one on a CPU."""
    nodes: Annotated[int, Field(ge=1, le=4096)] | None = None
    """Number of nodes. By default all hosts of an SSH target, or else the target's own setting."""
    strategy: Strategy = "ddp"
    """Distributed strategy. fsdp and deepspeed shard the model and optimizer state across GPUs."""
    zero_stage: Annotated[int, Field(ge=1, le=3)] = 2
    """DeepSpeed ZeRO stage: 1 shards the optimizer state, 2 also gradients, 3 also weights."""
    deepspeed_config: str | None = None
    """A DeepSpeed configuration file (JSON) on the worker. It implies the strategy deepspeed."""
    dry_run: bool = False
    """Prepare the data, show what would be sent and started, and end as Skipped."""
    job_id: Annotated[str, _job_id(80)] | None = None
    """An id for the job. Using it again resumes that job, or returns its result if it is done."""
    fresh: bool = False
    """Start over, even if there is a job to resume."""
    checkpoint_seconds: Annotated[float, Field(gt=0)] = 60.0
    """Seconds between checkpoints."""
    checkpoint_epochs: Annotated[int, Field(ge=1)] | None = None
    """Also save a checkpoint at this interval, in epochs."""
    keep_checkpoints: bool = False
    """Keep the checkpoint of every epoch, or of every checkpoint_epochs, in the job's folder."""
    log_every: Annotated[int, Field(ge=1)] | None = None
    """Logging interval in steps. By default 1% of the run, and at most 50."""
    output: str | None = None
    """Also write the model folder, the report, the result and the manifest to this folder."""
    wandb_project: Annotated[str, _PROJECT] | None = None
    """Also log settings and metrics to this Weights & Biases project."""
    time_limit_minutes: Annotated[float, Field(gt=0, le=100_000)] | None = None
    """Time limit for the whole run. pixkiln trains the best model that fits in it."""
    normal_class: Annotated[str, Field(max_length=1000), _ONE_LINE] | None = None
    """Train a defect detector on the images of this class alone. It labels an image with this class
    or with anomaly. Images of other classes test it. A folder without classes holds good images."""
    cascade: bool | None = None
    """Predict faster, by answering easy images from a small copy, if held-out images show no loss.
    By default a DINOv2 probe tries this, unless it has a time limit or a target recall."""

    @field_validator("target_recall", mode="before")
    @classmethod
    def _tidy_target_recall(cls, value: object) -> list[str] | None:
        """Equal targets give equal text, however they were written. A file may have a table."""
        if isinstance(value, dict):
            value = [f"{name}={recall}" for name, recall in value.items()]
        texts = value if isinstance(value, list | tuple) else [value] if value else []
        targets = read_target_recall(str(text) for text in texts if text)
        return [f"{name}={recall}" for name, recall in sorted(targets.items())] or None

    @model_validator(mode="after")
    def _check_starting_weights(self) -> Self:
        if self.weights and (self.pretrained or self.warm_start):
            raise ValueError(
                "weights cannot be combined with pretrained or warm_start. Unset one of them."
            )
        return self

    @field_validator("normal_class")
    @classmethod
    def _tidy_normal_class(cls, name: str | None) -> str | None:
        name = unicodedata.normalize("NFC", (name or "").strip())
        if name.lower() == ANOMALY:
            raise ValueError(f'name the class of the good images: all others become "{ANOMALY}"')
        return name or None

    @model_validator(mode="after")
    def _check_detector(self) -> Self:
        if not self.normal_class:
            return self
        if isinstance(self, TuneParameters):
            raise ValueError("A detector has no hyperparameters to tune. Use train.")
        unused = self.model_dump(include=_NOT_FOR_DETECTORS, exclude_defaults=True)
        if unused:
            raise ValueError(
                "With normal_class, no network is trained, and the time follows from image_size. "
                f"Unset {', '.join(sorted(unused))}."
            )
        return self

    @model_validator(mode="after")
    def _check_cascade(self) -> Self:
        if self.cascade and self.target_recall:
            raise ValueError("A cascade could miss what target_recall must find. Unset one.")
        return self

    @property
    def tries_cascade(self) -> bool:
        if self.cascade is None:
            return not (self.time_limit_minutes or self.target_recall)
        return self.cascade

    def model_spec(self) -> ModelSpec:
        overrides = self.model_dump(include=RECIPE_OVERRIDES, exclude_none=True)
        values = self.model_dump(include=_MODEL_FIELDS)
        values["recipe"] = DETECTOR if self.normal_class else self.recipe
        return ModelSpec(**values, overrides=overrides)

    def deciding_values(self) -> dict[str, Any]:
        """The values that are set and decide the model or its promotion, for the settings digest.

        The dataset has a digest of its own. How the job runs counts only if it changes the recipe.
        """
        of_the_model = (_MODEL_FIELDS | RECIPE_OVERRIDES) - {"strategy", "accumulation"}
        others = {"value_range", "deepspeed_config", "target_accuracy", "min_gain", "min_recall"}
        return self.model_dump(include=of_the_model | others | {"cascade"}, exclude_defaults=True)


class TuneParameters(TrainParameters):
    """The parameters of the tune flow: those of train, and these. One that you set is not tuned."""

    dataset: Dataset
    augment: Augment | None = None  # type: ignore[assignment]
    """Data augmentation, as in train. If it is unset, it is tuned."""
    budget: Annotated[float, Field(gt=0)] | None = None
    """On Clore: the spending limit in US dollars for all trials together."""
    job_id: Annotated[str, _job_id(40)] | None = None
    """An id for the search. A new id starts a separate search on the same data and settings."""
    fresh: bool = False
    """Start over, even if there is a search to resume."""
    time_limit_minutes: Annotated[float, Field(gt=0, le=100_000)] | None = None
    """Time limit for the whole run. The search stops early enough to register its best model."""
    trials: Annotated[int, Field(ge=1, le=1000)] = 10
    """Maximum number of trials, including those of earlier runs of this search. The first trial
    uses the default values."""

    def for_training(self) -> TrainParameters:
        """The default trial's parameters, without those that are about the whole search.

        Its `model_fields_set` has only those that this run fixes.
        """
        of_the_search = {"trials", "job_id", "fresh", "time_limit_minutes"}
        return TrainParameters(**self.model_dump(exclude=of_the_search, exclude_defaults=True))


class _UsesModel(Parameters):
    # Each subclass declares `model` and `weights` itself, since field order is the forms' order.

    @model_validator(mode="after")
    def _check_model_or_weights(self) -> Self:
        values = vars(self)
        if bool(values["model"]) == bool(values["weights"]):
            raise ValueError("Give either model or weights.")
        return self


class EvaluateParameters(_UsesModel, ReadsDataset):
    """The parameters of the evaluate flow."""

    dataset: Dataset
    model: Model = None
    weights: TutorialWeights = None
    include: Include = None
    exclude: Exclude = None
    group_by: GroupBy = None
    max_skipped: MaxSkipped = 0.1
    path_column: PathColumn = None
    label_column: LabelColumn = None
    split_column: SplitColumn = None
    image_folder: ImageFolder = None
    label_separator: LabelSeparator = None
    multi_label: MultiLabel = None
    label_from: LabelFrom = None
    extra_dataset: ExtraDataset = None
    encoding: Encoding = None
    value_range: ValueRange = None
    merge_labels: MergeLabels = None
    output: str | None = None
    """Also write report.html, and predictions.csv with a row for each image, to this folder."""


class PredictParameters(_UsesModel):
    """The parameters of the predict flow."""

    images: Annotated[list[str] | str, Field(min_length=1)]
    """Image files, folders, globs, archives or s3:// prefixes."""
    model: Model = None
    output: str | None = None
    """Where to write the predictions: a .csv, .jsonl or .parquet file, or a folder; local or s3://.
    {date} stands for the run's day. A flow run without an output writes under PIXKILN_HOME."""
    top_k: Annotated[int, Field(ge=1)] = 3
    """How many labels to list for each image."""
    rescore: bool = False
    """Also re-score the images that another version of the model has already scored."""
    shards: Annotated[int, Field(ge=1, le=256)] = 1
    """Split the work across this many flow runs on the work pool."""
    weights: TutorialWeights = None
    shard: Annotated[str, _SHARD] | None = None
    """Leave this empty. A run with shards sets it on the runs that it starts."""
    explain: str | None = None
    """Also write a heat map over each image to this local folder. Like Grad-CAM, it shows which
    regions decided the label."""
    append: bool = False
    """Add the new images' rows to the output, and keep every earlier row, also if its file is gone.
    Use it for an inbox that is emptied or refilled."""
    target: str = "local"
    """Where to score: local, or a Ray cluster that pixkiln.toml has as a target."""

    @model_validator(mode="after")
    def _check_append(self) -> Self:
        if self.append and not self.output:
            raise ValueError("append needs an output to add the rows to.")
        return self


_InputSide = Annotated[int, Field(ge=1, le=10_000)]


class ExportParameters(_UsesModel):
    """The parameters of `pixkiln export`."""

    model: Model = None
    output: str
    """The file or folder to write."""
    format: Literal["onnx", "pt2", "folder"] | None = None
    """Export format. pt2 is a torch.export file. By default the output's suffix decides."""
    weights: TutorialWeights = None
    with_decision: bool = False
    """Give an ONNX or pt2 file a second output: 0 for accept, 1 for review and 2 for unknown."""
    input_size: tuple[_InputSide, _InputSide] | None = None
    """HEIGHT WIDTH: an ONNX file takes only this size. OpenCV 4 needs that to resize as predict
    does. By default the file takes any size."""
    jpeg: bool | None = None
    """Whether the pixels for an ONNX file come from JPEG files, which predict scales down in its
    own way. By default, whether the training images did."""
    dynamic: bool = False
    """For a cascade: the ONNX file skips the second stage where it can, and is faster. OpenCV 4
    cannot load it. By default both stages see every image, with the same answers."""


class PromoteParameters(Parameters):
    """The parameters of the promote flow."""

    name: ModelName
    """Name of the registered model."""
    version: Annotated[int, Field(ge=1)] | Literal["pending", "previous", "challenger"]
    """The version to make the champion: pending to approve the one that waits, previous for a
    rollback, challenger, or a number."""
    by: Annotated[str, Field(max_length=100), _ONE_LINE] | None = None
    """Who decides this, for the model's history. By default your login name, or the run's name if
    you use a form."""
    reason: Annotated[str, Field(max_length=1000), _TEXT] | None = None
    """Why, for the model's history."""
    decline: bool = False
    """Decline the version that waits for approval. It becomes the challenger."""

    @model_validator(mode="after")
    def _check_decline(self) -> Self:
        if self.decline and self.version in ("previous", "challenger"):
            raise ValueError("Only the version that waits can be declined: give pending.")
        return self


class OffersParameters(Parameters):
    """The parameters of `pixkiln offers`."""

    target: str = "clore"
    """A Clore target, whose settings filter the offers."""
    gpu_type: GpuType = None
    max_price: MaxPrice = None
    spot: Spot = None
    gpus: Annotated[int, Field(ge=1)] | None = None
    """Minimum number of GPUs."""

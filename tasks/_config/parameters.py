"""Each parameter, once. The flows' forms, the flags, config files and the reference follow."""

import re
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from pixkiln.model_zoo._job import Strategy
from pixkiln.model_zoo._recipes import Metric, Optimizer, Precision, Schedule

MODEL_NAME = r"\w[\w .+-]{0,99}"


class Parameters(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @field_validator("group_by", check_fields=False)
    @classmethod
    def _has_a_group(cls, pattern: str | None) -> str | None:
        try:
            if pattern and not re.compile(pattern).groups:
                raise ValueError("put the part that names the object in parentheses")
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"not a regular expression ({error})") from None
        return pattern or None

    @field_validator("include", "exclude", "images", mode="before", check_fields=False)
    @classmethod
    def _one_is_a_list(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value


_DATASET = (
    "cifar10, cifar100, fashion-mnist, digits, or a folder, archive, CSV, https:// archive or "
    "s3:// prefix."
)
Dataset = Annotated[str, Field(description=_DATASET)]
Include = Annotated[
    list[str] | None, Field(description="Use only files whose relative path matches such a glob.")
]
Exclude = Annotated[
    list[str] | None, Field(description="Ignore files whose relative path matches such a glob.")
]
GroupBy = Annotated[
    str | None,
    Field(
        description="A regular expression over the relative path. Images with the same first "
        "group stay in one split."
    ),
]
MaxSkipped = Annotated[
    float,
    Field(ge=0, le=1, description="Fail above this share of bad files, overall or in one class."),
]
Model = Annotated[
    str | None,
    Field(description="NAME (its champion), NAME@alias, NAME/3, a models:/ URI or a model folder."),
]
TutorialWeights = Annotated[
    str | None, Field(description="In place of a model: the tutorial's bare cifar10.pth.")
]
MaxPrice = Annotated[
    Annotated[float, Field(gt=0)] | None,
    Field(description="On Clore: the most US dollars an hour for the server, fees included."),
]
GpuType = Annotated[
    str | None, Field(description="On Clore: words of the GPU's name, such as RTX 4090.")
]
Spot = Annotated[
    bool | None, Field(description="On Clore: bid on the spot market, where others can outbid you.")
]


class InspectParameters(Parameters):
    """The parameters of `pixkiln inspect`."""

    dataset: Dataset
    include: Include = None
    exclude: Exclude = None
    group_by: GroupBy = None
    max_skipped: MaxSkipped = 0.1
    manifest: str | None = None
    """Write each file's label, split, group, status and reason to this CSV file."""


class TrainParameters(Parameters):
    """The parameters of the train flow. One that is unset takes the recipe's value."""

    dataset: Dataset = "cifar10"
    name: Annotated[str, Field(pattern=f"^{MODEL_NAME}$")] | None = None
    """The registered model. By default it is named after the dataset."""
    recipe: str = "auto"
    """auto, tutorial, sprint, speedrun, resnet, finetune, or one from pixkiln.toml."""
    model: str | None = None
    """The network: simple_cnn, sprint_net, speedrun_net, torchvision's, timm's or your own."""
    epochs: Annotated[float, Field(gt=0, le=100_000)] | None = None
    """Passes over the training images; fractions are allowed."""
    target: str = "local"
    """Where to train: local, clore, or a target from pixkiln.toml."""
    batch_size: Annotated[int, Field(ge=2)] | None = None
    """Images per step, over all ranks."""
    lr: Annotated[float, Field(gt=0)] | None = None
    """The peak learning rate."""
    image_size: Annotated[int, Field(ge=16, le=2048)] | None = None
    """Images are squeezed to a square with this side."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    """Fixes the first weights, the order of images and their augmentation."""
    pretrained: bool | None = None
    """Start from the network's ImageNet weights."""
    weights: str | None = None
    """Start from a state dict (.pth, .safetensors), a model folder or a registered model."""
    warm_start: bool = False
    """Start from the champion, if there is one. Classes are matched by name."""
    head_only: bool | None = None
    """Train only the last layer, on features that are computed once."""
    balance: bool | None = None
    """Draw every class equally often."""
    augment: Literal["none", "no_crop", "no_flip", "standard", "strong"] = "standard"
    """standard is the recipe's own. no_crop keeps every pixel in view; no_flip never mirrors."""
    optimizer: Optimizer | None = None
    """Without lr, another optimizer than the recipe's takes its own usual rate."""
    schedule: Schedule | None = None
    """How the rate falls. step halves it after each third of the run."""
    weight_decay: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The optimizer's weight decay."""
    precision: Precision | None = None
    """auto is half precision on a GPU and fp32 on a CPU."""
    accumulation: Annotated[int, Field(ge=1)] | None = None
    """Split each rank's share of a batch into this many passes, to save memory."""
    metric: Metric | None = None
    """Picks the epoch, stops early and decides promotion. By default accuracy."""
    patience: Annotated[int, Field(ge=1)] | None = None
    """Stop after this many epochs without a better validation score."""
    min_gain: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Promote only if the metric beats the champion's by at least this much."""
    min_recall: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Promote only if every class has at least this recall."""
    include: Include = None
    exclude: Exclude = None
    group_by: GroupBy = None
    max_skipped: MaxSkipped = 0.1
    skip_unchanged: bool = False
    """End as Skipped if data and settings are those of the newest version."""
    min_new_images: Annotated[int, Field(ge=0)] = 0
    """With skip_unchanged, also skip until this many images are new or relabelled."""
    budget: Annotated[float, Field(gt=0)] | None = None
    """On Clore: the most US dollars that the job may spend, over all its retries."""
    max_price: MaxPrice = None
    gpu_type: GpuType = None
    spot: Spot = None
    processes: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Ranks per node. By default one per GPU, or one on a CPU."""
    nodes: Annotated[int, Field(ge=1, le=4096)] | None = None
    """By default all of an SSH target's hosts, or another target's own number."""
    strategy: Strategy = "ddp"
    """fsdp and deepspeed share the network's memory out over the ranks."""
    zero_stage: Annotated[int, Field(ge=1, le=3)] = 2
    """What deepspeed shares out: 1 the optimizer's state, 2 also gradients, 3 also weights."""
    dry_run: bool = False
    """Prepare the data, show what would be sent and started, and end as Skipped."""
    job_id: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,79}$")] | None = None
    """The same id again resumes that job, or returns its result."""
    fresh: bool = False
    """Start over, even if there is a job to resume."""
    checkpoint_seconds: Annotated[float, Field(gt=0)] = 60.0
    """Seconds between checkpoints."""
    checkpoint_epochs: Annotated[int, Field(ge=1)] | None = None
    """Also checkpoint after every so many epochs."""
    log_every: Annotated[int, Field(ge=1)] | None = None
    """Steps between logged points. By default a hundredth of the run, and at most 50."""
    output: str | None = None
    """A folder that also gets the model folder, the report, the result and the manifest."""
    wandb_project: Annotated[str, Field(pattern=r"^[^/\\#?%:]{1,128}$")] | None = None
    """Mirror settings and metrics to this Weights & Biases project."""

    @model_validator(mode="after")
    def _one_start(self) -> Self:
        if self.weights and (self.pretrained or self.warm_start):
            raise ValueError("Give weights, or pretrained and warm_start, but not both.")
        return self


class _UsesModel(Parameters):
    @model_validator(mode="after")
    def _one_model(self) -> Self:
        if bool(vars(self)["model"]) == bool(vars(self)["weights"]):
            raise ValueError("Give either model or weights.")
        return self


class EvaluateParameters(_UsesModel):
    """The parameters of the evaluate flow."""

    dataset: Dataset
    model: Model = None
    weights: TutorialWeights = None
    include: Include = None
    exclude: Exclude = None
    group_by: GroupBy = None
    max_skipped: MaxSkipped = 0.1


class PredictParameters(_UsesModel):
    """The parameters of the predict flow."""

    images: Annotated[list[str] | str, Field(min_length=1)]
    """Image files, folders, globs, archives or s3:// prefixes."""
    model: Model = None
    output: str | None = None
    """A .csv, .jsonl or .parquet file, or a folder; local or s3://. A flow run without one
    writes under PIXKILN_HOME."""
    top_k: Annotated[int, Field(ge=1)] = 3
    """How many labels to list for each image."""
    rescore: bool = False
    """Also score again the images whose rows are from another version of the model."""
    shards: Annotated[int, Field(ge=1, le=256)] = 1
    """Spread the work over this many runs on the work pool."""
    weights: TutorialWeights = None
    shard: Annotated[str, Field(pattern=r"^[0-9a-f]{8}/\d+$")] | None = None
    """Leave this empty. A run with shards sets it on the runs that it starts."""


class ExportParameters(_UsesModel):
    """The parameters of `pixkiln export`."""

    model: Model = None
    output: str
    """The file or folder to write."""
    format: Literal["onnx", "pt2", "folder"] | None = None
    """pt2 is torch.export's file. By default the output's suffix decides."""
    weights: TutorialWeights = None


class OffersParameters(Parameters):
    """The parameters of `pixkiln offers`."""

    target: str = "clore"
    """A Clore target, whose settings narrow the list."""
    gpu_type: GpuType = None
    max_price: MaxPrice = None
    spot: Spot = None
    gpus: Annotated[int, Field(ge=1)] | None = None
    """The fewest GPUs."""


DatasetSelection = InspectParameters | TrainParameters | EvaluateParameters
"""Parameters that choose images from a data set."""

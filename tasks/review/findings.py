"""A review of a dataset, from its scan to what is found."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo.cpu import cpu_prefers_bfloat16, keep_freed_memory
from pixkiln.model_zoo.errors import InputError
from pixkiln.model_zoo.images.packs import PackedImages
from pixkiln.model_zoo.job import TrainingPlan
from pixkiln.model_zoo.model.labels import label_kind
from pixkiln.tasks.config.analysis_parameters import ReviewParameters
from pixkiln.tasks.config.parameters import TrainParameters
from pixkiln.tasks.config.settings import Limits, Settings
from pixkiln.tasks.data import prepared
from pixkiln.tasks.data.manifest import SPLITS, Entry, ReasonKind, used
from pixkiln.tasks.data.prepared import Dataset
from pixkiln.tasks.data.scan import DatasetScan
from pixkiln.tasks.embeddings.store import EmbeddingStore
from pixkiln.tasks.evaluation.network_check import checked_network
from pixkiln.tasks.evaluation.scorer import reserved_gpus
from pixkiln.tasks.planning.choice import RecipeChooser
from pixkiln.tasks.planning.plan import make_plan, network_name
from pixkiln.tasks.registry import state_dicts
from pixkiln.tasks.runtime.home import cache

if TYPE_CHECKING:
    from pixkiln.model_zoo.probe.features import Features

_COPY_KINDS = (ReasonKind.CONFLICTING_LABELS, ReasonKind.IMAGE_HELD_OUT, ReasonKind.DUPLICATE)
"""Training leaves these exact copies out, but a review shows them."""


class ReviewImages:
    """It is no dataclass, because Prefect would visit every entry of the scan at each step."""

    def __init__(self, scan: DatasetScan, data: Dataset, chooser: RecipeChooser) -> None:
        self.scan = scan
        self.data = data
        self.limits = chooser.settings.limits
        self._chooser = chooser

    def plan(self, *, gpu: bool) -> TrainingPlan:
        """That of a probe on this machine, so that the two share their cached features."""
        return make_plan(self._chooser, self.data, None, gpu=gpu)


def backbone_chooser(params: ReviewParameters, settings: Settings) -> RecipeChooser:
    """Also checks `model` and `weights`."""
    settings.trust_networks()
    if params.model:
        network_name(params.model, settings)
    if params.weights and not state_dicts.is_weights_file(params.weights):
        raise InputError(
            f'weights is "{params.weights}", but a review takes only a state dict. A model that '
            "was trained on these images has learnt their wrong labels, and would hide them."
        )
    if params.weights:
        state_dicts.check_weights_file(params.weights)
    backbone = params.model_dump(include={"model", "weights", "image_size"})
    return RecipeChooser(TrainParameters(recipe="probe", **backbone).model_spec(), settings)


class Suspect(NamedTuple):
    entry: Entry
    suggested: str
    """As `Entry.label` writes it."""
    confidence: float


class Outlier(NamedTuple):
    entry: Entry
    similarity: float


class DuplicateGroup(NamedTuple):
    entries: list[Entry]

    @property
    def crosses_labels(self) -> bool:
        return len({entry.labels for entry in self.entries}) > 1

    @property
    def crosses_splits(self) -> bool:
        return len({entry.split for entry in self.entries}) > 1


class Review:
    """Each list has its worst finding first."""

    def __init__(self, images: ReviewImages) -> None:
        self.scan = images.scan
        self.data = images.data
        self.duplicates = _find_duplicates(images.scan, images.limits)
        self.suspects: list[Suspect] = []
        self.outliers: list[Outlier] = []

    def pixels(self, entry: Entry) -> NDArray[np.uint8]:
        return _packed(self.scan, [entry.digest]).take(np.array([0])).squeeze(0)


def review_dataset(images: ReviewImages) -> Review:
    """It takes a GPU if one is free."""
    with reserved_gpus() as gpus:
        return _review_on(gpus[0] if gpus else "cpu", images)


def _review_on(device: str, images: ReviewImages) -> Review:
    # These import torch.
    import torch

    from pixkiln.tasks.review.suspects import LabelledFeatures, find_outliers, find_suspect_labels

    plan = images.plan(gpu=device != "cpu")
    review = Review(images)
    data = images.data
    all_digests = prepared.split_digests(data, *SPLITS)
    entry_of = {entry.digest: entry for entry in reversed(used(images.scan.entries))}
    row_of = {digest: row for row, digest in enumerate(all_digests)}  # Each content counts once.
    rows = list(row_of.values())
    entries = [entry_of[digest] for digest in row_of]
    groups = prepared.split_groups(data, *SPLITS)[rows]
    # Test labels are judged too, but they have no say in which training labels get corrected.
    is_test = np.array([entry.split == "test" for entry in entries])

    # The features can be too large for a temporary folder that is held in memory.
    with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=cache()) as scratch:
        pixels = _packed(images.scan, list(row_of))
        features, embedding_width = backbone_features(
            plan, device, pixels, list(row_of), Path(scratch)
        )
        labelled = LabelledFeatures(
            features=features,
            labels=prepared.split_rows(data, *SPLITS)["label"][rows].astype(np.int64),
            label_sets=prepared.label_matrix(data),
            kind=label_kind(data),
            groups=groups,
            may_be_fitted=is_test if is_test.all() else ~is_test,
        )
        suspects = find_suspect_labels(labelled, torch.device(device))
        outliers = find_outliers(features, embedding_width, groups)

    for suspect in suspects:
        names = [data.classes[index] for index in suspect.suggested]
        suggested = label_kind(data).as_text(names)
        review.suspects.append(Suspect(entries[suspect.index], suggested, suspect.confidence))
    review.outliers = [Outlier(entries[index], value) for index, value in outliers.items()]
    return review


def backbone_features(
    plan: TrainingPlan, device: str, images: PackedImages, digests: Sequence[bytes], scratch: Path
) -> "tuple[Features, int]":
    """The features, mapped from files in `scratch`, and the width of their embedding."""
    # These import torch.
    import torch

    from pixkiln.model_zoo.model.end_to_end import scoring_batch_size
    from pixkiln.model_zoo.networks.build import move_to
    from pixkiln.model_zoo.probe.features import Extractor

    uses_bfloat16 = device == "cpu" and cpu_prefers_bfloat16(plan.card.network)
    precision, dtype = ("bf16", torch.bfloat16) if uses_bfloat16 else ("fp32", torch.float32)
    network = checked_network(plan.card, plan.start)
    move_to(network, torch.device(device))
    extractor = Extractor(network, plan.card, torch.device(device), dtype)
    batch_size = scoring_batch_size(images.size, torch.device(device))

    def compute(indices: NDArray[np.int64]) -> Iterator[torch.Tensor]:
        for start in range(0, len(indices), batch_size):
            yield extractor.in_full_batch(images.take(indices[start : start + batch_size]))

    keep_freed_memory(unlimited=False)
    store = EmbeddingStore.for_training(plan, precision)
    features = store.ensure(digests, extractor.width, compute, scratch)
    return features, extractor.embedding_width or extractor.width


def _packed(scan: DatasetScan, digests: Sequence[bytes]) -> PackedImages:
    return PackedImages(*scan.pixels.locate(digests), scan.preprocessing)


def _find_duplicates(scan: DatasetScan, limits: Limits) -> list[DuplicateGroup]:
    files = {}
    for entry in scan.entries:
        is_copy = entry.cause is not None and entry.cause.kind in _COPY_KINDS
        if entry.digest and (entry.status == "used" or is_copy):
            files[entry.file.location, entry.file.offset, entry.labels] = entry
    # A scan caches an image that is deeper than 8 bits only if training uses it.
    scan.pixels.fill([entry for entry in files.values() if entry.status != "used"], limits)
    entries = [entry for entry in files.values() if entry.digest]
    members = defaultdict(list)
    for entry in entries:
        members[scan.near_duplicates.get(entry.digest, entry.digest)].append(entry)
    groups = [DuplicateGroup(entries) for entries in members.values() if len(entries) > 1]
    return sorted(groups, key=lambda group: (not group.crosses_labels, not group.crosses_splits))

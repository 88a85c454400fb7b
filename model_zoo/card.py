"""`model.json`, and the other parts of a model folder that can be read without torch."""

import json
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from .errors import InputError
from .recipes import Views

FORMAT_VERSION = 4
"""A field that version 1 lacks has a default, with which such a model predicts as it always did.

A model is written in the lowest version that has all it needs: see `ModelCard.format_version`.
"""
SCORES_VERSION = 2
CARD_FILE = "model.json"
WEIGHTS_FILE = "weights.pt"
SEEN_FILE = "seen.bin"
"""The digests of the images that the model has seen: see `read_seen`."""
SPARED_FILE = "spared.bin"
"""Those of them that never trained its network: see `read_spared`. This file is optional."""
SCORES_FILE = "scores.json"
"""The model's scores on its test split. This file is optional."""
REFERENCE_FILE = "reference.npy"
"""The embeddings of some training images. Only a model that can say `unknown` has this file."""
CASCADE_FILE = "cascade.npz"
"""The head and the reference of a cascade's first stage."""
CASCADE_CPU_BATCH = 32
"""Reading the weights once should serve about eight images in the second stage too."""
DIGEST_BYTES = 16
"""An image is identified by this many leading bytes of its file's SHA-256."""

# A stored model refers to its network by name, so these architectures must never change.
BUILT_IN_NETWORKS = ("simple_cnn", "sprint_net", "speedrun_net")
TIMM_PREFIX = "timm/"
_NETWORKS_OF_4 = ("convnext_atto", "mobilenet_v3_pooled", "resnet18_local")

Decision = Literal["accept", "review", "unknown"]
DECISIONS: tuple[Decision, ...] = ("accept", "review", "unknown")
"""An exported model gives a decision as its index here, so the order must never change."""
NO_DECISION = -1

ANOMALY = "anomaly"
"""A defect detector's second class."""
FALSE_ALARM_RATE = 0.05
"""The share of good images that a detector's threshold is set to call anomalies."""

EVEN_ODDS = 0.5
NEVER = 2.0
"""A threshold that no probability reaches."""

DECODER_VERSION = 2
"""The decoder that new models get. Any change to the pixels of a file needs a new version."""
ValueRange = tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """How an image becomes the network's input. It is stored with the weights."""

    size: int
    """The whole image is resized to a square of this side, whatever its aspect ratio."""
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)
    views: Views = "plain"
    """Test-time augmentation: see `Recipe.views`."""
    value_range: ValueRange | None = None
    """The samples that become black and white, in an image that is deeper than 8 bits."""
    decoder_version: int = 1

    @property
    def decoding(self) -> tuple[int, int, ValueRange | None]:
        """The fields that decide the decoded pixels."""
        return self.size, self.decoder_version, self.value_range

    @property
    def image_bytes(self) -> int:
        """The size of one decoded image, at three bytes a pixel."""
        return 3 * self.size**2


@dataclass(frozen=True, kw_only=True)
class RecallTarget:
    """A class of which few images may be missed, and the threshold that sees to it."""

    label: str
    recall: float
    threshold: float
    """The probability from which an image gets this class, even if another is more probable."""
    held_out_cases: int
    """The held-out images of this class."""
    held_out_recall: float
    is_supported: bool
    """Whether the lower confidence bound of `held_out_recall` reaches the target."""

    def __post_init__(self) -> None:
        if not (0 < self.threshold <= 1 and 0 < self.recall < 1):
            raise ValueError("A target recall and its threshold must lie between 0 and 1.")


@dataclass(frozen=True, kw_only=True)
class Cascade:
    """When a small copy of an image is enough: see `model/cascade.py`."""

    size: int
    min_confidence: float
    min_similarity: float
    logit_scale: float
    early_share: float
    """The share of the held-out images that the first stage answered."""
    relative_cost: float
    """The arithmetic for those images, as a share of that without the cascade."""
    sha256: str

    def __post_init__(self) -> None:
        numbers = (self.min_confidence, self.min_similarity, self.logit_scale, self.relative_cost)
        if not all(map(math.isfinite, numbers)) or min(self.size, *numbers[2:]) <= 0:
            raise ValueError("A cascade's thresholds must be finite, and the rest positive.")


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """How logits become probabilities and decisions. It is fitted on held-out images."""

    temperature: float
    """The logits are divided by this."""
    target_accuracy: float
    accept_threshold: float | None
    """The lowest confidence that is accepted. None if the images could not support the target."""
    held_out_count: int
    class_thresholds: tuple[float, ...] = ()
    """For a multi-label model: the probability from which each class applies."""
    unknown_threshold: float | None = None
    """An image that is less similar than this to the reference is `unknown`."""
    reference_sha256: str = ""
    recall_targets: tuple[RecallTarget, ...] = ()
    """A multi-label model has their thresholds in `class_thresholds` too."""
    cascade: Cascade | None = None

    def __post_init__(self) -> None:
        thresholds = (self.accept_threshold, self.unknown_threshold)
        numbers = [*self.class_thresholds, *(value for value in thresholds if value is not None)]
        if not (0 < self.temperature < math.inf and all(map(math.isfinite, numbers))):
            raise ValueError("The temperature must be positive, and each threshold finite.")

    def to_json(self) -> dict[str, Any]:
        """Without a target recall and a cascade, this is what format 2 stores."""
        stored = asdict(self)
        for key in ("recall_targets", "cascade"):
            if not stored[key]:
                del stored[key]
        return stored


@dataclass(frozen=True, kw_only=True)
class ModelCard:
    """The content of `model.json`: everything about a model but its weights."""

    network: str
    small_stem: bool = False
    """Whether a ResNet starts with a 3 x 3 convolution and no pooling, which suits small images."""
    code: str = ""
    """The source code of a custom network."""
    classes: tuple[str, ...]
    multi_label: bool = False
    """Whether any number of classes can apply to an image. Each logit then gets a sigmoid."""
    preprocessing: Preprocessing
    calibration: Calibration | None = None
    """Without it, probabilities are the network's own, and the model makes no decisions."""
    weights_sha256: str = ""
    provenance: dict[str, Any] = field(default_factory=dict)
    bank_size: int = 0
    """The patches in a defect detector's memory bank. A classifier has none."""

    def __post_init__(self) -> None:
        thresholds = self.calibration.class_thresholds if self.calibration else ()
        if thresholds and len(thresholds) != len(self.classes):
            raise ValueError("Each class needs one threshold.")
        if not set(self.classes).issuperset(self.target_recall):
            raise ValueError("A target recall must be for one of the classes.")
        if self.bank_size and (self.bank_size < 0 or self.classes[1:] != (ANOMALY,)):
            raise ValueError(f"A detector has a memory bank, and then a class and {ANOMALY}.")

    @property
    def normal_class(self) -> str | None:
        """None unless it is a defect detector."""
        return self.classes[0] if self.bank_size else None

    @property
    def format_version(self) -> int:
        is_new_network = self.bank_size or self.network in _NETWORKS_OF_4
        if is_new_network or self.cascade or self.preprocessing.views == "turns":
            return 4
        return 3 if self.recall_targets else 2

    @property
    def cascade(self) -> Cascade | None:
        return self.calibration.cascade if self.calibration else None

    @property
    def recall_targets(self) -> tuple[RecallTarget, ...]:
        return self.calibration.recall_targets if self.calibration else ()

    @property
    def target_recall(self) -> dict[str, float]:
        """By class."""
        return {target.label: target.recall for target in self.recall_targets}

    @property
    def class_thresholds(self) -> tuple[float, ...]:
        """For `LabelKind.decide`. A single-label model has them only with a target recall."""
        if self.multi_label:
            stored = self.calibration.class_thresholds if self.calibration else ()
            return stored or (EVEN_ODDS,) * len(self.classes)
        by_class = {target.label: target.threshold for target in self.recall_targets}
        return tuple(by_class.get(name, NEVER) for name in self.classes) if by_class else ()

    def to_json(self) -> dict[str, Any]:
        stored = asdict(self)
        if not self.bank_size:
            del stored["bank_size"]
        return {
            "format_version": self.format_version,
            **stored,
            "calibration": self.calibration.to_json() if self.calibration else None,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "ModelCard":
        check_version("model", stored["format_version"], FORMAT_VERSION)
        preprocessing = stored["preprocessing"]
        check_version("model's decoder", preprocessing.get("decoder_version", 1), DECODER_VERSION)
        return cls(
            network=stored["network"],
            small_stem=stored["small_stem"],
            code=stored.get("code", ""),
            classes=tuple(stored["classes"]),
            multi_label=stored.get("multi_label", False),
            preprocessing=Preprocessing(
                size=preprocessing["size"],
                mean=tuple(preprocessing["mean"]),
                std=tuple(preprocessing["std"]),
                views=preprocessing["views"],
                value_range=_read_value_range(preprocessing.get("value_range")),
                decoder_version=preprocessing.get("decoder_version", 1),
            ),
            calibration=_read_calibration(stored.get("calibration")),
            weights_sha256=stored["weights_sha256"],
            provenance=stored["provenance"],
            bank_size=stored.get("bank_size", 0),
        )


def _read_calibration(stored: dict[str, Any] | None) -> Calibration | None:
    if stored is None:
        return None
    return replace(
        Calibration(**stored),
        class_thresholds=tuple(stored["class_thresholds"]),
        recall_targets=tuple(RecallTarget(**each) for each in stored.get("recall_targets", ())),
        cascade=Cascade(**stored["cascade"]) if stored.get("cascade") else None,
    )


def _read_value_range(stored: list[float] | None) -> ValueRange | None:
    if stored is None:
        return None
    low, high = map(float, stored)
    if not 0 < high - low < float("inf"):
        raise ValueError(f"value_range is {stored}")
    return low, high


def check_version(kind: str, version: int, max_version: int) -> None:
    """Refuse a file that a newer pixkiln wrote."""
    if version > max_version:
        raise InputError(
            f"This {kind} has format version {version}, and this pixkiln reads up to "
            f"{max_version}. Upgrade pixkiln."
        )


def read_card(folder: Path) -> ModelCard:
    path = folder / CARD_FILE
    if not path.is_file():
        raise InputError(f"{folder} is not a model folder: it has no {CARD_FILE}.")
    try:
        return ModelCard.from_json(json.loads(path.read_bytes()))
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({error!r}).") from None


def read_seen(folder: Path) -> set[bytes]:
    """The digests of the training and validation images of this model and those it started from."""
    try:
        return _unpack((folder / SEEN_FILE).read_bytes())
    except FileNotFoundError:
        raise InputError(f"{folder} is incomplete: it has no {SEEN_FILE}.") from None


def read_spared(folder: Path) -> set[bytes]:
    """The seen images that at most chose an epoch or fitted a probe's head, in all ancestors."""
    path = folder / SPARED_FILE
    return _unpack(path.read_bytes()) if path.exists() else set()


def _unpack(packed: bytes) -> set[bytes]:
    starts = range(0, len(packed), DIGEST_BYTES)
    return {packed[start : start + DIGEST_BYTES] for start in starts}


def pack_seen(digests: Iterable[bytes]) -> bytes:
    """The content of `seen.bin` for these digests."""
    return b"".join(sorted(set(digests)))

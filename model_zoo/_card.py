"""`model.json` and the other torch-free parts of a model folder."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ._errors import InputError
from ._recipes import Views

FORMAT_VERSION = 1
CARD_FILE, WEIGHTS_FILE, SEEN_FILE = "model.json", "weights.pt", "seen.bin"
SCORES_FILE = "scores.json"
"""The model's figures on its test split. A model folder may lack it."""
DIGEST_BYTES = 16
"""An image is named by this many leading bytes of its file's SHA-256."""

# A stored model names its network, so a name here keeps its shape for ever.
BUILT_IN_NETWORKS = ("simple_cnn", "sprint_net", "speedrun_net")
TIMM_PREFIX = "timm/"


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    size: int
    """The whole image is squeezed to a square of this side."""
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)
    views: Views = "plain"

    @property
    def image_bytes(self) -> int:
        """The size of one decoded image, at three bytes a pixel."""
        return 3 * self.size**2


@dataclass(frozen=True, kw_only=True)
class ModelCard:
    network: str
    small_stem: bool = False
    """A ResNet that starts with a 3 x 3 convolution and no pooling, for small images."""
    code: str = ""
    """The source of a site's own network."""
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    weights_sha256: str = ""
    provenance: dict[str, Any] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "ModelCard":
        check_version("model", stored["format_version"], FORMAT_VERSION)
        steps = stored["preprocessing"]
        return cls(
            network=stored["network"],
            small_stem=stored["small_stem"],
            code=stored.get("code", ""),
            classes=tuple(stored["classes"]),
            preprocessing=Preprocessing(
                size=steps["size"],
                mean=tuple(steps["mean"]),
                std=tuple(steps["std"]),
                views=steps["views"],
            ),
            weights_sha256=stored["weights_sha256"],
            provenance=stored["provenance"],
        )


def check_version(kind: str, found: int, known: int) -> None:
    if found > known:
        raise InputError(
            f"This {kind} has format version {found}, and this pixkiln reads up to {known}. "
            "Upgrade pixkiln."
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
    """The images that this model or its ancestors trained on, or chose an epoch on."""
    try:
        packed = (folder / SEEN_FILE).read_bytes()
    except FileNotFoundError:
        raise InputError(f"{folder} is incomplete: it has no {SEEN_FILE}.") from None
    return {packed[at : at + DIGEST_BYTES] for at in range(0, len(packed), DIGEST_BYTES)}


def pack_seen(digests: Iterable[bytes]) -> bytes:
    return b"".join(sorted(set(digests)))

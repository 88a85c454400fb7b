"""Storing and checking what a node sends back: log lines, checkpoints and the model.

A node may be untrusted. So it cannot choose where a file is stored, and nothing from it is run.
"""

import re
import shutil
from collections.abc import Callable, Collection
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pixkiln.model_zoo.atomic import atomic_file, atomic_folder
from pixkiln.model_zoo.card import CARD_FILE, SEEN_FILE, WEIGHTS_FILE
from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.model_zoo.job import (
    CHECKPOINT_FOLDER,
    EPOCHS_FOLDER,
    MODEL_FOLDER,
    OPTIONAL_OUTPUTS,
    RESULT_FILE,
    JobSpec,
)

_CHECKPOINT_NAME = re.compile(r"step-[0-9]{9}\.pt")
_CHECKPOINTS_KEPT = 2


class Result(BaseModel):
    """The trainer's `result.json`."""

    model_config = ConfigDict(defer_build=True)
    steps: int = Field(ge=0, lt=2**40)
    steps_per_epoch: int = Field(gt=0)
    kept_epoch: float
    validation: dict[str, float] | None
    train_seconds: float = Field(ge=0, allow_inf_nan=False)
    resumed_from_step: int
    weights_sha256: str


def read_result(folder: Path) -> Result:
    return Result.model_validate_json((folder / RESULT_FILE).read_bytes())


def read_log_offset(offset_file: Path) -> int:
    """How many bytes of one node's log have been copied, as `append_lines` recorded it."""
    if not offset_file.exists():
        return 0
    return int(offset_file.read_text() or 0)


def append_lines(log: Path, offset_file: Path, offset: int, text: bytes) -> None:
    """Append the complete lines of `text`, which starts at `offset` in one node's log."""
    complete_lines = text[: text.rfind(b"\n") + 1]
    if not complete_lines:
        return
    with log.open("ab") as file:
        file.write(complete_lines)
    offset_file.write_text(str(offset + len(complete_lines)))


def newest_checkpoint(folder: Path) -> Path | None:
    return max(_checkpoints(folder), default=None)


def _checkpoints(folder: Path) -> list[Path]:
    """Oldest first. Steps are padded with zeros, so the names sort in the order of the steps."""
    return sorted((folder / CHECKPOINT_FOLDER).glob("step-*.pt"))


def fetch_checkpoint(folder: Path, name: str, fetch: Callable[[Path], object]) -> bool:
    """Fetch a node's checkpoint if its name is valid and it is the newest. Returns whether so."""
    if not _CHECKPOINT_NAME.fullmatch(name):
        return False
    newest = newest_checkpoint(folder)
    if newest and name <= newest.name:
        return False
    with atomic_file(folder / CHECKPOINT_FOLDER / name) as draft:
        fetch(draft)
    for old in _checkpoints(folder)[:-_CHECKPOINTS_KEPT]:
        old.unlink()
    return True


def fetch_kept_checkpoints(
    folder: Path, names: Collection[str], fetch: Callable[[str, Path], object]
) -> None:
    """Fetch those of a node's `names` that the job was asked to keep, and that are not here yet."""
    if not names:
        return
    for name in JobSpec.read(folder).kept_checkpoint_names:
        path = folder / EPOCHS_FOLDER / name
        if name in names and not path.exists():
            with atomic_file(path) as draft:
                fetch(name, draft)


def fetch_result(
    folder: Path, result: bytes, names: Collection[str], fetch: Callable[[str, Path], object]
) -> None:
    """Fetch the job's outputs, and store the result. `names` lists the job's folder on the node."""
    for name in OPTIONAL_OUTPUTS:
        if name in names:
            with atomic_file(folder / name) as draft:
                fetch(name, draft)
    if MODEL_FOLDER in names:  # The job of `pixkiln doctor` may have no model.
        with atomic_folder(folder / MODEL_FOLDER) as draft:
            for name in (CARD_FILE, WEIGHTS_FILE, SEEN_FILE):
                fetch(f"{MODEL_FOLDER}/{name}", draft / name)
    # The result is written last, because its presence means that the job is done.
    with atomic_file(folder / RESULT_FILE) as draft:
        draft.write_bytes(result)


def check_returned_model(folder: Path, spec: JobSpec) -> None:
    """Check the weights, and replace the card and the list of seen images with the local ones."""
    # These import torch.
    from pixkiln.model_zoo.model.weights import read_weights_file, weights_digest, write_model
    from pixkiln.model_zoo.networks.build import build_network

    model_folder = folder / MODEL_FOLDER
    try:
        weights = read_weights_file(model_folder / WEIGHTS_FILE)
        if weights_digest(weights) != read_result(folder).weights_sha256:
            raise PixkilnError("its weights do not have the digest that it reports")
        build_network(spec.card).load_state_dict(weights)
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise PixkilnError("its weights are not finite")
    except (PixkilnError, ValidationError, RuntimeError, TypeError, AttributeError) as error:
        (folder / RESULT_FILE).unlink()
        shutil.rmtree(model_folder, ignore_errors=True)
        raise PixkilnError(
            f"The node returned an invalid model, which was deleted: {error!s:.300}"
        ) from None
    seen_images = (folder / SEEN_FILE).read_bytes()
    write_model(model_folder, spec.card, weights, seen_images)

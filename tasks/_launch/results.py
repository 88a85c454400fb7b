"""What comes back from a node. It is stored under names of ours, and read as data only."""

import re
import shutil
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pixkiln.model_zoo._atomic import atomic_file, atomic_folder
from pixkiln.model_zoo._card import CARD_FILE, SEEN_FILE, WEIGHTS_FILE
from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.model_zoo._job import CHECKPOINT_FOLDER, MODEL_FOLDER, RESULT_FILE, JobSpec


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


def bytes_read(mark: Path) -> int:
    """How much of one node's log has been copied."""
    return int(mark.read_text() or 0) if mark.exists() else 0


def append_lines(log: Path, mark: Path, offset: int, text: bytes) -> None:
    if lines := text[: text.rfind(b"\n") + 1]:
        with log.open("ab") as file:
            file.write(lines)
        mark.write_text(str(offset + len(lines)))


def newest_checkpoint(folder: Path) -> Path | None:
    return max((folder / CHECKPOINT_FOLDER).glob("step-*.pt"), default=None)


def take_checkpoint(folder: Path, name: str, fetch: Callable[[Path], object]) -> None:
    """Only if it is newer than ours."""
    ours = newest_checkpoint(folder)
    if re.fullmatch(r"step-[0-9]{9}\.pt", name) and name > (ours.name if ours else ""):
        with atomic_file(folder / CHECKPOINT_FOLDER / name) as draft:
            fetch(draft)
        for old in sorted((folder / CHECKPOINT_FOLDER).glob("step-*.pt"))[:-2]:
            old.unlink()


def take_result(
    folder: Path, result: bytes, has_model: bool, fetch: Callable[[str, Path], object]
) -> None:
    """The result comes last, since it says that the job is done. A checkup makes no model."""
    if has_model:
        with atomic_folder(folder / MODEL_FOLDER) as draft:
            for name in (CARD_FILE, WEIGHTS_FILE, SEEN_FILE):
                fetch(f"{MODEL_FOLDER}/{name}", draft / name)
    with atomic_file(folder / RESULT_FILE) as draft:
        draft.write_bytes(result)


def check_returned_model(folder: Path, spec: JobSpec) -> None:
    """Keep only the tensors. The card and the list of seen images are written anew from ours."""
    from pixkiln.model_zoo._networks.build import build_network
    from pixkiln.model_zoo._weights import read_weights_file, weights_digest, write_model

    try:
        weights = read_weights_file(folder / MODEL_FOLDER / WEIGHTS_FILE)
        if weights_digest(weights) != read_result(folder).weights_sha256:
            raise PixkilnError("its weights do not have the digest that it reports")
        build_network(spec.card).load_state_dict(weights)
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise PixkilnError("its weights are not finite")
    except (PixkilnError, ValidationError, RuntimeError, TypeError, AttributeError) as error:
        (folder / RESULT_FILE).unlink()
        shutil.rmtree(folder / MODEL_FOLDER, ignore_errors=True)
        raise PixkilnError(
            f"What came back is not the model that was asked for, so it was dropped: {error!s:.300}"
        ) from None
    write_model(folder / MODEL_FOLDER, spec.card, weights, (folder / SEEN_FILE).read_bytes())

"""What the commands write, and how each is known when it has no digest."""

import mmap
from collections.abc import Sequence
from pathlib import Path

from pixkiln.model_zoo.card import (
    CARD_FILE,
    REFERENCE_FILE,
    SCORES_FILE,
    SEEN_FILE,
    SPARED_FILE,
    WEIGHTS_FILE,
)
from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.data.manifest import MANIFEST_CSV
from pixkiln.tasks.storage.outputs import OutputKind, check_output, starts_with

SCORED_COLUMNS = ("path", "label", "predicted", "confidence", "decision", "correct")

_SCORED_START = ",".join(SCORED_COLUMNS).encode()
_MODEL_FILES = {CARD_FILE, WEIGHTS_FILE, SEEN_FILE, SPARED_FILE, SCORES_FILE, REFERENCE_FILE}
_RESULT_START = b'{\n "format_version": 1,\n "name": '
_REPORT_START = (
    b'<!doctype html>\n<html lang="en"><meta charset="utf-8">\n'
    b'<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; img-src data:'
)


def _is_model_folder(path: Path) -> bool:
    if not (path / CARD_FILE).is_file():
        return False
    has_only_our_names = all(child.name in _MODEL_FILES for child in path.iterdir())
    return has_only_our_names and _holds_model_card(path / CARD_FILE)


def _holds_model_card(path: Path) -> bool:
    """Both formats of an exported model store the card's JSON without compression."""
    if not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.rfind(b'"weights_sha256": ') >= 0


def _is_result(path: Path) -> bool:
    return starts_with(path, _RESULT_START)


def _is_manifest_of_a_run(path: Path) -> bool:
    """With no result beside it, a manifest came from `inspect`, and may hold corrected labels."""
    return MANIFEST_CSV.has_our_format(path) and _is_result(path.with_name("result.json"))


MODEL_FOLDER = OutputKind("a model folder", _is_model_folder, is_folder=True)
EXPORTED_MODEL = OutputKind("an exported model", _holds_model_card)
REPORT = OutputKind("a report", lambda path: starts_with(path, _REPORT_START))
TRAIN_OUTPUTS = {
    "model": MODEL_FOLDER,
    "manifest.csv": OutputKind("a training run's manifest", _is_manifest_of_a_run),
    "result.json": OutputKind("a result", _is_result),
    "report.html": REPORT,
}
EVALUATE_OUTPUTS = {
    "predictions.csv": OutputKind("an evaluation", lambda path: starts_with(path, _SCORED_START)),
    "report.html": REPORT,
}


def table_kind(columns: Sequence[str]) -> OutputKind:
    header = ",".join(columns).encode() + b"\r\n"
    return OutputKind("a table", lambda path: starts_with(path, header))


def check_evaluate_output(folder: Path) -> None:
    if _is_result(folder / "result.json"):
        raise InputError(
            f"{folder} is a train run's output, whose report would be lost. Choose another folder."
        )
    for name, kind in EVALUATE_OUTPUTS.items():
        check_output(folder / name, kind)


def check_train_output(folder: Path) -> None:
    for name, kind in TRAIN_OUTPUTS.items():
        check_output(folder / name, kind)

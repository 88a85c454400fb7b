"""The images to label, as a table to fill in, and as tasks for Label Studio."""

import json
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

from pixkiln.model_zoo._card import ModelCard, read_card
from pixkiln.tasks._inference.rows import Row
from pixkiln.tasks._models.references import ResolvedModel
from pixkiln.tasks._storage import store
from pixkiln.tasks._storage.paths import is_s3
from pixkiln.tasks._system.text import write_csv

# The names in Label Studio's own template for image classification.
_IMAGE = "image"
_CHOICE = "choice"


def write_label_files(stem: str, rows: Sequence[Row], model: ResolvedModel) -> tuple[str, str]:
    """Write STEM.csv, STEM.json and STEM.xml. Returns the locations of the first two."""
    card = read_card(model.folder)
    with store.writing(f"{stem}.csv") as draft:
        cells = (
            (row.path, "", row.labels if card.multi_label else row.label, row.certainty)
            for row in rows
        )
        write_csv(draft, ("path", "label", "guess", "confidence"), cells)

    model_version = f"{model.name}/{model.version}" if model.name else model.version
    tasks = [_task(row, model_version) for row in rows]
    store.write(f"{stem}.json", json.dumps(tasks, indent=1).encode())
    store.write(f"{stem}.xml", _labelling_interface(card))
    return f"{stem}.csv", f"{stem}.json"


def _task(row: Row, model_version: str) -> dict[str, Any]:
    address = row.path if is_s3(row.path) else f"/data/local-files/?d={quote(row.path)}"
    labels = json.loads(row.labels or "[]")
    choices = {
        "type": "choices",
        "from_name": _CHOICE,
        "to_name": _IMAGE,
        "value": {"choices": labels},
    }
    prediction = {
        "model_version": model_version,
        "score": row.certainty,
        "result": [choices] if labels else [],
    }
    return {"data": {_IMAGE: address}, "predictions": [prediction]}


def _labelling_interface(card: ModelCard) -> bytes:
    """The configuration of a Label Studio project that can show these tasks."""
    view = ElementTree.Element("View")
    ElementTree.SubElement(view, "Image", name=_IMAGE, value=f"${_IMAGE}")
    kind = "multiple" if card.multi_label else "single"
    choices = ElementTree.SubElement(view, "Choices", name=_CHOICE, toName=_IMAGE, choice=kind)
    for name in card.classes:
        ElementTree.SubElement(choices, "Choice", value=name)
    ElementTree.indent(view)
    return ElementTree.tostring(view, "unicode").encode(errors="backslashreplace") + b"\n"

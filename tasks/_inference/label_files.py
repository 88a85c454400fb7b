"""The images to label, as a table to fill in, and as tasks for Label Studio.

An inbox may be refilled under the same names long before anybody has labelled them. So each row has
its image's hash, and the images are copied beside the table.
"""

import hashlib
import json
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

from pixkiln.model_zoo._card import ModelCard, read_card
from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.tasks._config.settings import load_settings
from pixkiln.tasks._inference.rows import Row
from pixkiln.tasks._models.references import ResolvedModel
from pixkiln.tasks._storage import store
from pixkiln.tasks._storage.archives import is_archive, read_archive
from pixkiln.tasks._storage.base import RefusedError, UnreadableFileError
from pixkiln.tasks._storage.paths import is_s3
from pixkiln.tasks._system.text import write_csv

# The names in Label Studio's own template for image classification.
_IMAGE = "image"
_CHOICE = "choice"
_COLUMNS = ("path", "label", "guess", "confidence", "sha256", "copy")
_THREADS = 8


def write_label_files(stem: str, rows: Sequence[Row], model: ResolvedModel) -> tuple[str, str]:
    """Write STEM/, STEM.csv, STEM.json and STEM.xml. Returns the table's and the tasks' places."""
    card = read_card(model.folder)
    copies = _copy_images(stem, rows)
    with store.writing(f"{stem}.csv") as draft:
        guesses = (row.labels if card.multi_label else row.label for row in rows)
        cells = (
            (row.path, "", guess, row.certainty, row.sha256, copies.get(row.path))
            for row, guess in zip(rows, guesses, strict=True)
        )
        write_csv(draft, _COLUMNS, cells)

    model_version = f"{model.name}/{model.version}" if model.name else model.version
    tasks = [_task(row, copies.get(row.path, row.path), model_version) for row in rows]
    store.write(f"{stem}.json", json.dumps(tasks, indent=1).encode())
    store.write(f"{stem}.xml", _labelling_interface(card))
    return f"{stem}.csv", f"{stem}.json"


def _copy_images(folder: str, rows: Sequence[Row]) -> dict[str, str]:
    """The location of each row's copy, by its path. An image that has already changed has none."""
    hashes = {row.path: row.sha256 for row in rows}
    copies = {}

    def save(path: str, content: bytes) -> None:
        if hashlib.sha256(content).hexdigest() == hashes[path]:
            # The copy ends in the whole path, so that group_by and the globs match it alike.
            names = [name for name in path.removeprefix("s3://").split("/") if name.strip(".")]
            copies[path] = posixpath.join(folder, *names)
            store.write(copies[path], content)

    def copy_file(path: str) -> bool:
        try:
            content = store.read_file(store.find_file(path, ""))
        except (UnreadableFileError, RefusedError):
            return False
        save(path, content)
        return True

    with ThreadPoolExecutor(_THREADS) as pool:
        were_read = list(pool.map(copy_file, hashes))
    others = [path for path, was_read in zip(hashes, were_read, strict=True) if not was_read]
    for path, content in _archive_members(others):
        save(path, content)
    return copies


def _archive_members(paths: Sequence[str]) -> Iterator[tuple[str, bytes]]:
    """The content at each path that leads into an archive. Each archive is read once."""
    by_archive = defaultdict(set)
    for path in paths:
        parents = (path[:end] for end, character in enumerate(path) if character == "/")
        for parent in filter(is_archive, parents):
            by_archive[parent].add(path)
    for archive, wanted in by_archive.items():
        members = read_archive(archive, archive, load_settings().limits, best_effort=True)
        with suppress(PixkilnError), closing(members):  # It may be a folder, or already gone.
            for member in members:
                path = f"{archive}/{member.name}"
                if path in wanted and member.content:
                    yield path, member.content
                    wanted.remove(path)
                if not wanted:
                    break


def _task(row: Row, shown: str, model_version: str) -> dict[str, Any]:
    address = shown if is_s3(shown) else f"/data/local-files/?d={quote(shown)}"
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
    data = {_IMAGE: address, "path": row.path, "sha256": row.sha256}
    return {"data": data, "predictions": [prediction]}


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

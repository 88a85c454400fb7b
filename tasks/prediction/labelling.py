"""The images that are most worth labelling, as a table to fill in and as tasks for Label Studio.

Uncertainty alone would fill the list with many views of one hard case.

An inbox may be refilled under the same names long before anybody has labelled them. So each row has
its image's hash, and the images are copied beside the table. The copies of a list that nobody has
labelled expire.
"""

import csv
import hashlib
import heapq
import io
import json
import os
import posixpath
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import date, timedelta
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

import numpy as np
from defusedxml.ElementTree import DefusedXMLParser
from numpy.typing import NDArray

from pixkiln.model_zoo.card import EVEN_ODDS, read_card
from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.model_zoo.model.top_k import sketches_from_text
from pixkiln.tasks.config.settings import load_settings
from pixkiln.tasks.data.formats.records import LIST_NAME
from pixkiln.tasks.prediction.rows import Row
from pixkiln.tasks.registry.references import ResolvedModel
from pixkiln.tasks.runtime.text import write_csv
from pixkiln.tasks.storage import store
from pixkiln.tasks.storage.archives import is_archive, read_archive
from pixkiln.tasks.storage.base import RefusedError, UnreadableFileError, is_s3

_MAX_TO_LABEL = 100
_MAX_CANDIDATES = 1000
_UNKNOWN_UNCERTAINTY = 0.5
"""A model can be confident about an image that is unlike all of its training images."""
_MIN_DISTANCE = 1e-6
"""So that uncertainty still decides among images whose sketches are equal."""

# The names in Label Studio's own template for image classification.
_IMAGE = "image"
_CHOICE = "choice"
_COLUMNS = ("path", "label", "guess", "confidence", "sha256", "copy")
_THREADS = 8

_DAYS_KEPT = 30
_LISTS_KEPT = 2
"""The copies of this many lists before the new one stay, however old they are."""
_OWN_FILES = ("to-label-", "dropped-", "changed-", "sources-", "index.json")


def most_uncertain(rows: Iterable[Row]) -> list[Row]:
    """The candidates for `choose_to_label`."""
    return heapq.nlargest(_MAX_CANDIDATES, rows, key=_uncertainty)


def choose_to_label(candidates: Sequence[Row]) -> list[Row]:
    uncertainties = np.array([_uncertainty(row) for row in candidates])
    sketches = sketches_from_text(row.sketch for row in candidates)
    return [candidates[index] for index in rank(uncertainties, sketches, _MAX_TO_LABEL)]


def rank(
    uncertainties: NDArray[np.float64], sketches: NDArray[np.float32], count: int
) -> list[int]:
    """Each next image has the largest product of uncertainty and distance from those before it.

    So the start of the list is a good choice too, for somebody who labels only a part.
    """
    chosen: list[int] = []
    distances = np.ones(len(sketches))
    for _ in range(min(count, len(sketches))):
        worth = uncertainties * np.maximum(distances, _MIN_DISTANCE)
        worth[chosen] = -1
        best = int(worth.argmax())
        from_best = np.linalg.norm(sketches - sketches[best], axis=1)
        distances = np.minimum(distances, from_best) if chosen else from_best
        chosen.append(best)
    return chosen


def _uncertainty(row: Row) -> float:
    certainty = row.certainty or 0.0
    if certainty < EVEN_ODDS and certainty == row.confidence and row.top_k:
        # With a target recall, the model may be sure of another class than the label.
        certainty = max([certainty, *(entry["confidence"] for entry in json.loads(row.top_k))])
    uncertainty = 1 - certainty
    return max(uncertainty, _UNKNOWN_UNCERTAINTY) if row.decision == "unknown" else uncertainty


def write_label_files(stem: str, rows: Sequence[Row], model: ResolvedModel) -> tuple[str, str]:
    """Write STEM/, STEM.csv, STEM.json and STEM.xml. Returns the table's and the tasks' places."""
    card = read_card(model.folder)
    with suppress(OSError, PixkilnError):  # A worker may not be allowed to delete.
        _expire_copies(posixpath.dirname(stem))
    copies = _copy_images(stem, rows)
    with store.writing(f"{stem}.csv") as draft:
        guesses = (row.labels if card.multi_label else row.label for row in rows)
        cells = (
            (row.path, "", guess, row.certainty, row.sha256, copies.get(row.path))
            for row, guess in zip(rows, guesses, strict=True)
        )
        write_csv(draft, _COLUMNS, cells)

    # A project fills in only the predictions of the version that it saw first.
    model_version = model.name or "pixkiln"
    tasks = [_task(row, copies.get(row.path, row.path), model_version) for row in rows]
    store.write(f"{stem}.json", json.dumps(tasks, indent=1).encode())
    interface = labelling_interface(card.classes, multi_label=card.multi_label)
    store.write(f"{stem}.xml", interface.encode(errors="backslashreplace") + b"\n")
    return f"{stem}.csv", f"{stem}.json"


def _copy_images(folder: str, rows: Sequence[Row]) -> dict[str, str]:
    """The location of each row's copy, by its path. An image that has already changed has none.

    No image leaves its machine or its bucket, since other people may be able to read the output.
    """
    hashes = {row.path: row.sha256 for row in rows if bucket_of(row.path) == bucket_of(folder)}
    copies = {}

    def save(path: str, content: bytes) -> None:
        if hashlib.sha256(content).hexdigest() == hashes[path]:
            copies[path] = posixpath.join(folder, copy_name(path))
            store.write(copies[path], content)

    read_images(list(hashes), save)
    return copies


def read_images(paths: Sequence[str], take: Callable[[str, bytes], object]) -> None:
    """Call `take`, in several threads, with each of these rows' paths that still has content."""

    def read_file(path: str) -> bool:
        try:
            content = store.read_file(store.find_file(path, ""))
        except (UnreadableFileError, RefusedError):
            return False
        take(path, content)
        return True

    with ThreadPoolExecutor(_THREADS) as pool:
        were_read = list(pool.map(read_file, paths))
    others = [path for path, was_read in zip(paths, were_read, strict=True) if not was_read]
    for path, content in _archive_members(others):
        take(path, content)


def bucket_of(location: str) -> str | None:
    return location.split("/")[2] if is_s3(location) else None


def copy_name(path: str) -> str:
    """The copy ends in the whole path, so that group_by and the globs match it alike."""
    return "/".join(name for name in path.removeprefix("s3://").split("/") if name.strip("."))


def _expire_copies(sidecar: str) -> None:
    """Delete the copies of old lists that show no sign of work. Their tables stay."""
    names = store.names_in(sidecar)
    last_day = f"{date.today() - timedelta(_DAYS_KEPT):%Y%m%d}"
    tables = (name.removesuffix(".csv") for name in names if name.endswith(".csv"))
    lists = [match for match in map(LIST_NAME.fullmatch, tables) if match]
    for stem in (match[0] for match in lists[:-_LISTS_KEPT] if match["day"] < last_day):
        folder = f"{sidecar}/{stem}"
        copies = _unlabelled_copies(sidecar, stem, names)
        store.remove(folder, copies)
        if copies and not is_s3(folder):
            for path in [*sorted(Path(folder).rglob("*/"), reverse=True), Path(folder)]:
                with suppress(OSError):
                    path.rmdir()


def _unlabelled_copies(sidecar: str, stem: str, names: Sequence[str]) -> list[str]:
    """The names of a list's copies. Empty if anybody may have labelled them."""
    folder = f"{sidecar}/{stem}"
    # Any other file of its name is the table in another format, or the mark that training leaves.
    suffixes = {name.removeprefix(stem) for name in names if name.startswith(stem)}
    if suffixes - {"", ".csv", ".json", ".xml"} or not (is_s3(folder) or "" in suffixes):
        return []
    copies = [file.name for file in store.walk_files(folder)]
    if not copies:
        return []
    others = (name for name in names if "." in name and not name.startswith(_OWN_FILES))
    if any(stem.encode() in _text_of(f"{sidecar}/{name}") for name in others):
        return []
    try:
        text = (store.read(f"{folder}.csv") or b"").decode()
        header, *rows = csv.reader(io.StringIO(text, newline=""))
    except (ValueError, csv.Error):
        return []
    is_unedited = tuple(header) == _COLUMNS and all(
        len(row) == len(_COLUMNS) and not row[_COLUMNS.index("label")] for row in rows
    )
    # Sorting the copies into other folders is labelling too.
    is_unsorted = is_unedited and {copy_name(row[0]) for row in rows}.issuperset(copies)
    return copies if is_unsorted else []


def _text_of(location: str) -> bytes:
    """A file's content, or a workbook's XML. Empty for a folder."""
    content = (store.describe_file(location, "").stamp and store.read(location)) or b""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(content)) as workbook:
        names = (name for name in workbook.namelist() if name.endswith(".xml"))
        return b"".join(map(workbook.read, names))
    return content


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
    address = shown if is_s3(shown) else f"/data/local-files/?d={quote(os.fsencode(shown))}"
    guess = prediction(json.loads(row.labels or "[]"), row.certainty, model_version)
    data = {_IMAGE: address, "path": row.path, "sha256": row.sha256}
    return {"data": data, "predictions": [guess]}


def prediction(
    labels: Sequence[str],
    score: float | None,
    model_version: str,
    control: str = _CHOICE,
    image: str = _IMAGE,
) -> dict[str, Any]:
    """A task's prediction, for an interface with these names."""
    value = {"choices": list(labels)}
    choices = {"type": "choices", "from_name": control, "to_name": image, "value": value}
    return {"model_version": model_version, "score": score, "result": [choices] if labels else []}


def labelling_interface(classes: Iterable[str], *, multi_label: bool) -> str:
    """The configuration of a Label Studio project that can show these tasks."""
    kind = "multiple" if multi_label else "single"
    image = f'<Image name="{_IMAGE}" value="${_IMAGE}" zoomControl="true"/>'
    choices = f'<Choices name="{_CHOICE}" toName="{_IMAGE}" choice="{kind}" showInline="true"/>'
    return with_classes(f"<View>{image}{choices}</View>", _CHOICE, classes)


def with_classes(interface: str, control: str, classes: Iterable[str]) -> str:
    """The interface, with a choice for each class that the question `control` lacks."""
    builder = ElementTree.TreeBuilder(insert_comments=True)
    parser = DefusedXMLParser(target=builder)
    parser.feed(interface)
    view = parser.close()
    choices = next(each for each in view.iter("Choices") if each.get("name") == control)
    present = {each.get("alias") or each.get("value") for each in choices.iter("Choice")}
    missing = [name for name in classes if name not in present]
    for name in missing:
        # Label Studio shows a task's data in place of $name, and stores the alias if there is one.
        shown = name.replace("$", "$\N{WORD JOINER}")
        alias = {"alias": name} if shown != name else {}
        ElementTree.SubElement(choices, "Choice", alias, value=shown)
    ElementTree.indent(view)
    return ElementTree.tostring(view, "unicode") if missing else interface

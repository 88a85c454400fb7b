"""Drawing the sample for an audit from a prediction output.

The store keeps the sample's predictions and images, so the output and the inbox may change before
anybody has labelled it. The table shows nothing of the predictions.
"""

import hashlib
import json
import logging
import posixpath
import random
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from itertools import islice
from typing import NamedTuple

from pixkiln.model_zoo.card import read_seen
from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.config.label_parameters import SampleLabelsParameters
from pixkiln.tasks.labels.store import Batch, LabelStore, Sampled, digest_of, next_id, now
from pixkiln.tasks.prediction.labelling import bucket_of, copy_name, read_images
from pixkiln.tasks.prediction.output import Output
from pixkiln.tasks.prediction.parts import read_predictions
from pixkiln.tasks.registry.registry import Registry
from pixkiln.tasks.runtime.text import write_csv
from pixkiln.tasks.storage import store
from pixkiln.tasks.storage.base import is_s3, local_path
from pixkiln.tasks.storage.outputs import check_output, writing_output

log = logging.getLogger(__name__)

_COLUMNS = ("path", "label", "sha256", "copy", "audit")
_ROWS_PER_STEP = 64


@dataclass(frozen=True, kw_only=True)
class SampleLabelsResult:
    """A sample of predictions that waits for its labels."""

    name: str
    output: str
    audit: str
    """The sample's batch in the store."""
    size: int
    population: int
    """How many scored images it was drawn from."""
    gone: int
    """Images that were drawn, but have been deleted or replaced since they were scored."""
    versions: dict[str, int]
    """How many of the sample's images each version of the model has scored."""

    @property
    def summary(self) -> str:
        return (
            f"{self.output} has {self.size:,} of {self.population:,} scored images. Fill in its "
            "labels from the top, without looking at the predictions, and then add it."
        )


class _Prediction(NamedTuple):
    scored_at: str
    path: str
    sha256: str
    """Empty in the rows of releases 0.1 and 0.2."""
    labels: str
    """A JSON list."""
    decision: str
    version: str


def draw_sample(params: SampleLabelsParameters) -> SampleLabelsResult:
    output = Output(params.predictions)
    table = _check_table(params.output)
    registry = Registry()
    registry.require(params.name, "latest")
    check_model(output, params.name)
    population = _latest_predictions(params.predictions, params.since)
    random.SystemRandom().shuffle(population)

    label_store = LabelStore(params.name)
    history = label_store.read()
    audit = next_id(history)
    folder = f"{posixpath.splitext(table)[0]}-{audit}"
    drawn: dict[str, _Prediction] = {}
    shown: dict[str, str] = {}
    gone = 0

    def images() -> Iterator[tuple[str, str, bytes]]:
        nonlocal gone
        for row, content in _with_contents(population):
            if content is None:
                gone += 1
                continue
            sha256 = hashlib.sha256(content).hexdigest()
            if drawn.setdefault(sha256, row) is not row:
                continue
            # Other people may be able to read another bucket.
            if bucket_of(folder) in (None, bucket_of(row.path)):
                shown[sha256] = f"{folder}/{copy_name(row.path)}"
                store.write(shown[sha256], content)
            yield sha256, row.path, content

    copies = label_store.add_copies(islice(images(), params.size))
    if not drawn:
        raise InputError(
            f"Every image in {output.location} has been deleted or replaced since it was scored. "
            "Draw the sample before the images are removed."
        )
    # Any first rows are then a random sample too. The hash's first half decides the split.
    sampled = [
        Sampled(key, tuple(json.loads(row.labels)), row.path, copies[key], *row[-2:])
        for key, row in sorted(drawn.items(), key=lambda item: item[0][32:])
    ]
    label_store.append(
        Batch(id=audit, kind="sample", time=now(), source=output.location, sampled=sampled)
    )
    rows = [(each.path, "", each.sha256, shown.get(each.sha256), audit) for each in sampled]
    result = SampleLabelsResult(
        name=params.name,
        output=_write_table(table, rows),
        audit=audit,
        size=len(sampled),
        population=len(population),
        gone=gone,
        versions=dict(Counter(each.version for each in sampled)),
    )
    _warn_of_limits(result, sampled, registry)
    return result


def _check_table(output: str) -> str:
    if not output.lower().endswith(".csv"):
        raise InputError(f"The output {output} must end in .csv.")
    if not is_s3(output):
        check_output(local_path(output))
        return str(local_path(output))
    if store.describe_file(output, "").stamp:
        raise InputError(f"{output} exists, and may have labels. Choose another output.")
    return output


def _write_table(location: str, rows: list[tuple[str, str, str, str | None, str]]) -> str:
    if is_s3(location):
        with store.writing(location) as path:
            write_csv(path, _COLUMNS, rows)
        return location
    with writing_output(local_path(location)) as draft:
        write_csv(draft.path, _COLUMNS, rows)
    return str(draft.destination)


def check_model(output: Output, name: str) -> None:
    """A row has only its version's number. The sidecar, if it is there, also has the name."""
    index = output.read_index()
    model = index.pins.get(index.run, "") if index else ""
    if model.startswith("models:/") and not model.startswith(f"models:/{name}/"):
        raise InputError(f'{output.location} has the predictions of {model}, and not of "{name}".')


def _latest_predictions(location: str, since: date | None) -> list[_Prediction]:
    """One for each distinct image. An appended output may have several."""
    latest: dict[str, _Prediction] = {}
    first_day = since.isoformat() if since else ""
    for scored in read_predictions(location):
        if scored.status != "ok":
            continue
        row = _Prediction(
            sys.intern(scored.scored_at or ""),
            scored.path,
            scored.sha256 or "",
            sys.intern(scored.labels or json.dumps([scored.label])),
            sys.intern(scored.decision or ""),
            sys.intern(scored.model_version),
        )
        key = row.sha256 or row.path
        if row.scored_at >= (latest[key].scored_at if key in latest else first_day):
            latest[key] = row
    if not latest:
        when = f" on or after {since}" if since else ""
        raise InputError(f"{location} has no image that was scored{when}.")
    return list(latest.values())


def _with_contents(rows: list[_Prediction]) -> Iterator[tuple[_Prediction, bytes | None]]:
    """The content is None if the image that was scored is no longer at its path.

    The copies of the images to label do not stand in for it: they are of uncertain images only.
    """
    hashes: dict[str, str | None] = {}  # An inbox may have had other images under a name every day.
    for start in range(0, len(rows), _ROWS_PER_STEP):
        step = rows[start : start + _ROWS_PER_STEP]
        paths = {row.path for row in step if hashes.get(row.path, row.sha256) == row.sha256}
        contents: dict[str, bytes] = {}
        read_images(sorted(paths), contents.__setitem__)
        for path in paths:
            hashes[path] = hashlib.sha256(contents[path]).hexdigest() if path in contents else None
        for row in step:
            is_same = row.sha256 in ("", hashes[row.path])
            yield row, contents.get(row.path) if is_same else None


def _warn_of_limits(result: SampleLabelsResult, sampled: list[Sampled], registry: Registry) -> None:
    if result.gone:
        log.warning(
            f"{result.gone:,} drawn image(s) are gone, and were passed over. If images are removed "
            "by their prediction, the sample is biased: draw it before they are."
        )
    champion = registry.find(result.name, "champion")
    own = [each for each in sampled if champion and each.version == str(champion.number)]
    if len(own) < len(sampled):
        log.warning(
            f"The champion scored {len(own):,} of the {len(sampled):,} images, and only those "
            "count for its audit. To draw from newer predictions, set since."
        )
    seen = read_seen(registry.model_folder(champion)) if champion else set()
    trained_on = sum(digest_of(each.sha256) in seen for each in own)
    if trained_on:
        log.warning(
            f"The champion was trained on {trained_on:,} of the images, so it will do worse on new "
            "ones than this audit shows."
        )

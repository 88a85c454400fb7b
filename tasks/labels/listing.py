"""A model's labels as users see them: the whole history, or that of one image."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.labels.store import Batch, History, Label, LabelStore
from pixkiln.tasks.registry.registry import Registry
from pixkiln.tasks.storage import store
from pixkiln.tasks.storage.base import is_s3, local_path

_SHA256_PREFIX = re.compile(r"[0-9a-fA-F]{8,64}")


@dataclass(frozen=True, kw_only=True)
class ListLabelsResult:
    """A model's labels and their batches, oldest first."""

    name: str
    labels: list[dict[str, Any]]
    """Each has sha256, label, by, time, batch, path, and state: current, replaced or withdrawn."""
    batches: list[dict[str, Any]]

    def table(self) -> list[list[str]]:
        columns = ("time", "batch", "by", "label", "state", "sha256", "path")
        rows = [list(columns)]
        for label in self.labels:
            shown = label | {"sha256": label["sha256"][:12]}
            rows.append([str(shown[column]) for column in columns])
        return rows


def list_labels(name: str, image: str | None = None) -> ListLabelsResult:
    history = LabelStore(name).read()
    if not history.batches:
        Registry().require(name, "latest")  # The name may be misspelt.
    wanted = _hashes_of(image, history) if image else None
    labels = [
        _label_record(label, batch, history)
        for batch in history.batches
        for label in batch.labels
        if wanted is None or label.sha256 in wanted
    ]
    shown = {label["batch"] for label in labels}
    batches = [
        _batch_record(batch, history)
        for batch in history.batches
        if batch.kind != "withdrawal" and (wanted is None or batch.id in shown)
    ]
    return ListLabelsResult(name=name, labels=labels, batches=batches)


def _hashes_of(image: str, history: History) -> set[str]:
    prefix = image.lower() if _SHA256_PREFIX.fullmatch(image) else None
    location = image if is_s3(image) or prefix else str(local_path(image))
    if store.describe_file(location, "").stamp:
        return {hashlib.sha256(store.read(location) or b"").hexdigest()}
    hashes = {
        label.sha256
        for label in history.labels
        if label.path in (image, location) or (prefix and label.sha256.startswith(prefix))
    }
    if not hashes and not prefix:
        raise InputError(f"There is no file {location}, and no label has that path.")
    return hashes


def _label_record(label: Label, batch: Batch, history: History) -> dict[str, Any]:
    state = "current" if history.current.get(label.sha256) is label else "replaced"
    return {
        "sha256": label.sha256,
        "label": list(label.labels) if batch.multi_label else label.labels[0],
        "by": label.by,
        "time": label.time,
        "batch": label.batch,
        "path": label.path,
        "state": "withdrawn" if batch.id in history.withdrawals else state,
    }


def _batch_record(batch: Batch, history: History) -> dict[str, Any]:
    withdrawal = history.withdrawals.get(batch.id)
    return {
        "batch": batch.id,
        "kind": batch.kind,
        "by": batch.by,
        "time": batch.time,
        "source": batch.source,
        "images": len(batch.labels) + len(batch.sampled),
        "withdrawn": withdrawal and {"by": withdrawal.by, "time": withdrawal.time},
    }


def describe_withdrawal(name: str, batch: Batch) -> str:
    if batch.kind == "sample":
        return f"The audit {batch.id} of {name} is withdrawn. Its labels are still trained on."
    return f"Batch {batch.id} of {name} is withdrawn, with its {len(batch.labels):,} label(s)."

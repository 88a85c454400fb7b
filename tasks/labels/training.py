"""A model's stored labels, as training and scoring join them to a dataset."""

from functools import cache

from pixkiln.tasks.data.joining import StoredLabels
from pixkiln.tasks.data.manifest import UNTAGGED, Entry
from pixkiln.tasks.labels.store import History, LabelStore, digest_of
from pixkiln.tasks.registry.label_run import LABEL_BATCH_TAG
from pixkiln.tasks.registry.registry import Registry


def labels_for_training(name: str, history: History, registry: Registry) -> StoredLabels | None:
    """An image's latest label counts. Its first decides the split, so no correction moves it."""
    if not history.current:
        return None
    first = {digest_of(label.sha256): label for label in reversed(list(history.valid_labels))}
    labels = _current_labels(history)

    def entries() -> list[Entry]:
        files = LabelStore(name, registry.timeout_seconds).files(labels.keys(), history)
        found = []
        for digest, label in first.items():
            files[digest].name = label.path
            found.append(Entry(files[digest], labels[digest], label.split, label.group))
            if not labels[digest]:
                found[-1].ignore(UNTAGGED)
        return found[::-1]

    @cache
    def held_out_before() -> set[bytes] | None:
        versions = [
            each for which in ("champion", "latest") if (each := registry.find(name, which))
        ]
        listed = (entry for version in versions for entry in registry.manifest(version))
        return {e.digest for e in listed if e.split in ("val", "test")} if versions else None

    return StoredLabels(
        labels=labels,
        entries=entries,
        selected={
            digest
            for digest, label in first.items()
            if label.is_selected and label.split in ("", "train")
        },
        held_out_before=held_out_before,
        new_classes={each for batch in history.valid for each in batch.new_classes},
    )


def labels_for_scoring(name: str | None) -> StoredLabels | None:
    """They correct a dataset's labels, and add no image to it."""
    history = LabelStore(name).read() if name else History()
    return StoredLabels(labels=_current_labels(history)) if history.current else None


def _current_labels(history: History) -> dict[bytes, tuple[str, ...]]:
    return {digest_of(sha256): label.labels for sha256, label in history.current.items()}


def last_batch_trained_on(name: str) -> int:
    """The number of the newest batch that the last training had. An experiment does not count."""
    versions = (each for each in Registry().list_versions(name) if not each.is_experiment)
    return next((int(version.tags.get(LABEL_BATCH_TAG, 0)) for version in versions), 0)

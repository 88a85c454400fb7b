"""A dataset as a defect detector sees it: one normal class, and all other images as `anomaly`."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from pixkiln.model_zoo.card import ANOMALY
from pixkiln.model_zoo.errors import InputError, suggest
from pixkiln.tasks.data.formats.records import Findings
from pixkiln.tasks.data.manifest import UNTAGGED, Entry, Reason, ReasonKind, class_names, used
from pixkiln.tasks.data.spelling import known_spellings
from pixkiln.tasks.runtime.text import format_list

MIN_ANOMALIES = 20
"""Fewer say too little about missed defects to calibrate a model on them."""
_MAX_PIXELS = 1024 * 224**2
"""Of each class's training and validation images. Their patches then take 400 MB."""
_MIN_IMAGES_AT_ANY_SIZE = 200


def label_flat_folder(entries: Sequence[Entry], normal_class: str) -> None:
    """In a folder that has no classes, every image is a good one."""
    if class_names(entries):
        return
    for entry in entries:
        if entry.cause and entry.cause.kind is ReasonKind.OUTSIDE_CLASS_FOLDERS:
            entry.labels = (normal_class,)
            entry.use()


def find_normal_class(name: str, classes: Collection[str]) -> str:
    """The class, as the dataset spells it."""
    name = known_spellings([name], classes).get(name, name)
    if name in classes:
        return name
    hint = suggest(name, sorted(classes))
    if len(classes) == 1 and ANOMALY not in classes:
        hint = f' If its images are the good ones, set normal_class to "{min(classes)}".'
    raise InputError(
        f'normal_class is "{name}", but the dataset has {format_list(sorted(classes))}.{hint}'
    )


def relabel(entries: Iterable[Entry], normal_class: str) -> None:
    """Give each image one of the two labels. Of several, any other than the normal one decides."""
    for entry in entries:
        entry.multi_label = False
        if any(name != normal_class for name in entry.labels):
            entry.labels = (ANOMALY,)
        elif not (entry.labels or entry.cause):  # It has no defect's label, but is not called good.
            entry.ignore(UNTAGGED)


def describe_others(entries: Iterable[Entry], normal_class: str, findings: Findings) -> None:
    others = Counter(name for entry in used(entries) for name in entry.labels)
    if not others.pop(normal_class, 0):
        findings.warnings.append(f'No image has the class "{normal_class}", so all are anomalies.')
    if others:
        counts = format_list((f"{name} ({others[name]:,})" for name in sorted(others)), 30)
        findings.notes.append(f'All but "{normal_class}" count as "{ANOMALY}": {counts}.')


def move_few_anomalies_to_test(entries: Sequence[Entry], *, has_test_split: bool) -> None:
    """They train nothing, and the gate needs them most. A user's own test of them stays as it is.

    An anomaly stays with the good images of its group, which would otherwise be left out.
    """
    images = used(entries)
    anomalies = [entry for entry in images if entry.label == ANOMALY]
    tested = sum(entry.split == "test" for entry in anomalies)
    if tested >= (1 if has_test_split else MIN_ANOMALIES):
        return
    good_groups = {entry.group for entry in images if entry.group and entry.label != ANOMALY}
    for entry in anomalies:
        if entry.group not in good_groups:
            entry.split = "test"


def ignore_surplus(entries: Sequence[Entry], image_size: int) -> None:
    """Bound a job's time and disk. The sample is by content, so new images change little of it."""
    limit = max(_MIN_IMAGES_AT_ANY_SIZE, _MAX_PIXELS // image_size**2)
    surplus = Reason(ReasonKind.SURPLUS, {"limit": limit})
    counts: Counter[str] = Counter()
    for entry in sorted(
        used(entries), key=lambda entry: entry.digest[8:]
    ):  # Not the split's bytes.
        if entry.split != "test":
            counts[entry.label] += 1
            if counts[entry.label] > limit:
                entry.ignore(surplus)


def describe_use(entries: Sequence[Entry], normal_class: str) -> str:
    """What becomes of the images, for the log."""
    counts = Counter((entry.label == ANOMALY, entry.split == "test") for entry in used(entries))
    text = (
        f'The detector learns from {counts[False, False]:,} images of "{normal_class}", and is '
        f"tested on {counts[False, True]:,} others and on {counts[True, True]:,} anomalies."
    )
    if counts[True, False]:
        text += (
            f" The other {counts[True, False]:,} anomalies change no weight: at most they "
            "calibrate its confidence."
        )
    surplus = sum(bool(each.cause and each.cause.kind is ReasonKind.SURPLUS) for each in entries)
    return f"{text} {surplus:,} more images are not needed." if surplus else text

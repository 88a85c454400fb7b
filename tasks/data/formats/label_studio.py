"""Label Studio's exports. JSON has its reader here; JSON-MIN and CSV are read as tables."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any
from urllib.parse import unquote

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.data.filters import has_image_suffix
from pixkiln.tasks.data.formats.cells import Choice, choices_in, name_choices
from pixkiln.tasks.data.formats.records import (
    LIST_NAME,
    LabelFile,
    Labels,
    NoLabelsError,
    Origin,
    Row,
    label_set,
)
from pixkiln.tasks.data.manifest import NOT_ANNOTATED, UNTAGGED, Reason, ReasonKind
from pixkiln.tasks.runtime.text import format_list

_LOCAL_FILES_PREFIX = "/data/local-files/?d="


class _Record(BaseModel):
    model_config = ConfigDict(defer_build=True, coerce_numbers_to_str=True)


class _Result(_Record):
    from_name: str = "choice"
    value: dict[str, Any] = {}


class Annotation(_Record):
    id: Any = None
    completed_by: Any = None
    created_username: str | None = None
    """Such as "First Last name@example.org, 7". Only the API gives it."""
    was_cancelled: bool | None = None
    ground_truth: bool | None = None
    created_at: str | None = None
    updated_at: str | None = None
    result: list[_Result] | None = None

    @property
    def annotator(self) -> str:
        words = (self.created_username or "").rpartition(",")[0].split()
        return words[-1] if words else f"Label Studio user {self.completed_by}"

    @property
    def time(self) -> float | None:
        return parse_time(self.updated_at or self.created_at or "")

    def choices(self, control: str) -> list[Choice]:
        results = (result for result in self.result or () if result.from_name == control)
        return [choice for result in results for choice in choices_in(result.value) or ()]


class Task(_Record):
    id: Any = None
    data: dict[str, Any]
    file_upload: Any = None
    annotations: list[Annotation] | None = None

    @property
    def valid_annotations(self) -> list[Annotation]:
        return [each for each in self.annotations or () if not each.was_cancelled]


def is_export(records: Sequence[dict[str, Any]]) -> bool:
    return any(
        isinstance(record.get("data"), dict) and "annotations" in record for record in records
    )


def read_tasks(
    source: LabelFile, records: Sequence[dict[str, Any]], splits: Sequence[str]
) -> Labels:
    """`splits` has each task's split, or an empty text."""
    try:
        tasks = TypeAdapter(list[Task]).validate_python(records)
    except ValidationError as error:
        first = error.errors()[0]
        index, *keys = first["loc"]
        place = f"task {int(index) + 1}, {'.'.join(map(str, keys))}"
        raise InputError(f"{source.title}, {place}: {first['msg']}.") from None
    image_key = _image_key(source, tasks)
    control = _control_name(source, tasks)
    source.findings.notes.append(
        f'{source.title}: paths from "{image_key}", labels from the choices of "{control}".'
    )
    annotations = (annotation for task in tasks for annotation in task.valid_annotations)
    name_of = name_choices(choice for each in annotations for choice in each.choices(control))
    rows = []
    for number, (task, split) in enumerate(zip(tasks, splits, strict=True), 1):
        address = image_path(str(task.data.get(image_key) or ""))
        sha256 = str(task.data.get("sha256") or "").strip()
        # pixkiln's own tasks show a copy of the image, and also say where the original was.
        path = str((sha256 and task.data.get("path")) or address)
        is_from_list = bool(LIST_NAME.search(str(task.file_upload)))
        row = Row(path, (), split, problem=NOT_ANNOTATED, is_from_list=is_from_list)
        answers = [row]
        for annotation in task.valid_annotations:
            labels = label_set(*(name_of[choice] for choice in annotation.choices(control)))
            answer = row._replace(
                labels=labels,
                problem=None if labels else UNTAGGED,
                labelled_at=annotation.time,
                is_ground_truth=bool(annotation.ground_truth),
            )
            answers.append(answer)
        rows += [answer.checked(f"task {number}", sha256, address) for answer in answers]
    is_own = any(task.data.keys() >= {"image", "path", "sha256"} for task in tasks)
    return Labels(
        format="Label Studio JSON",
        rows=combine_annotations(source, rows),
        origin=Origin.TO_LABEL if is_own else Origin.LABEL_STUDIO,
    )


def parse_time(text: str) -> float | None:
    """An annotation's time, in seconds since 1970."""
    with suppress(ValueError):
        time = datetime.fromisoformat(text)
        return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    return None


def image_path(address: str) -> str:
    """The address of a local file holds its path in a query, where it is percent-encoded."""
    _, prefix, path = address.strip().rpartition(_LOCAL_FILES_PREFIX)
    return unquote(path, errors="surrogateescape") if prefix else path


def combine_annotations(source: LabelFile, rows: Iterable[Row]) -> list[Row]:
    """One row for each image, with the labels that `vote` gives. Ground truth alone counts."""
    rows_by_image = defaultdict(list)
    for row in rows:
        rows_by_image[row.path, row.digest].append(row)
    combined = []
    outvoted = []
    for (path, _), image_rows in rows_by_image.items():
        votes = [row for row in image_rows if row.problem is not NOT_ANNOTATED] or image_rows
        votes = [row for row in votes if row.is_ground_truth] or votes
        counts = Counter(row.labels for row in votes)
        labels = vote([row.labels for row in votes])
        winner = next((row for row in votes if bool(row.labels) == bool(labels)), votes[0])
        winner = winner._replace(labels=labels or ())
        if labels is None:
            options = " or ".join(" + ".join(option) or "no label" for option in counts)
            problem = Reason(ReasonKind.ANNOTATIONS_DISAGREE, {"labels": options})
            winner = winner._replace(labels=(), problem=problem)
        elif len(counts) > 1:
            outvoted.append(path)
        combined.append(winner)
    if outvoted:
        source.findings.warnings.append(
            f"The annotations of {len(outvoted)} image(s) disagree, and the majority decided: "
            f"{format_list(outvoted)}."
        )
    return combined


def vote(answers: Sequence[tuple[str, ...]]) -> tuple[str, ...] | None:
    """The classes that over half of the answers have. None if undecided."""
    counts = Counter(name for answer in answers for name in answer or ("",))
    winners = [name for name, count in counts.items() if count * 2 > len(answers)]
    return label_set(*winners) if winners else None


def _image_key(source: LabelFile, tasks: Sequence[Task]) -> str:
    keys = list(dict.fromkeys(key for task in tasks for key in task.data))
    likely = [key for key in keys if key == "image"] or [
        key for key in keys if any(has_image_suffix(str(task.data.get(key))) for task in tasks)
    ]
    return _choose(source, "--path-column", source.spec.path_column, likely or keys, keys)


def _control_name(source: LabelFile, tasks: Sequence[Task]) -> str:
    annotations = [annotation for task in tasks for annotation in task.valid_annotations]
    results = [result for annotation in annotations for result in annotation.result or ()]
    names = sorted({each.from_name for each in results if choices_in(each.value) is not None})
    if not names:
        raise NoLabelsError(f"{source.title} has no annotation with choices, so it has no labels.")
    wanted = ",".join(source.spec.label_column or ())
    return _choose(source, "--label-column", wanted, names, names)


def _choose(
    source: LabelFile, flag: str, wanted: str | None, likely: list[str], names: list[str]
) -> str:
    if wanted and wanted in names:
        return wanted
    if not wanted and len(likely) == 1:
        return likely[0]
    found = format_list((f'"{name}"' for name in names), 20)
    raise NoLabelsError(f"The tasks in {source.title} have {found}. Name one with {flag}.")

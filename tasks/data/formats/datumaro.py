"""The formats in which Datumaro, and so CVAT, exports tags: its own, and those of known datasets.

Each has a file for each subset. Class folders and CVAT's XML have readers of their own.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.data.formats import json_records
from pixkiln.tasks.data.formats.cells import flag_value
from pixkiln.tasks.data.formats.delimited import read_records
from pixkiln.tasks.data.formats.records import (
    LabelFile,
    Labels,
    NoLabelsError,
    Row,
    label_set,
    split_named,
)
from pixkiln.tasks.data.manifest import UNTAGGED

VOC_LIST = re.compile(r"(^|/)ImageSets/Main/[^/]+\.txt$")
OPEN_IMAGES_HEADER = "ImageID,Source,LabelName,Confidence\n"
_UNREAD = re.compile(r"(.*/)?(datum-\d+\.arrow|[^/]+\.datum|batches\.meta|mnist_train\.csv)")
"""These hold pixels or labels in layouts of their own."""
_IMAGENET_LINE = re.compile(r'(?:"(?P<stem>[^"]+)")?(?P<rest>\S*)(?P<numbers>( +[0-9]{1,9})*) *')


def refuse_unread_formats(title: str, names: Iterable[str]) -> None:
    for name in filter(_UNREAD.fullmatch, names):
        raise InputError(
            f"{title} has {name}, which is in a format that pixkiln does not read. Convert it with "
            'Datumaro to the format "datumaro", with its images.'
        )


def is_native(document: dict[str, Any]) -> bool:
    return isinstance(document.get("categories"), dict) and "items" in document


def read_native(source: LabelFile, document: dict[str, Any]) -> Labels:
    """`annotations/SUBSET.json`."""
    declared = document["categories"].get("label", {}).get("labels", ())
    classes = {number: label["name"] for number, label in enumerate(declared)}
    rows = []
    for item in document["items"]:
        tags = (tag for tag in item.get("annotations", ()) if tag["type"] == "label")
        path = item.get("image", {}).get("path") or item["id"]
        rows.append(_row(path, (classes[tag["label_id"]] for tag in tags)))
    return _labels(source, "Datumaro", rows, f"../images/{_stem(source)}")


def is_coco(document: dict[str, Any]) -> bool:
    return document.keys() >= {"images", "annotations", "categories"}


def read_coco(source: LabelFile, document: dict[str, Any]) -> Labels:
    """`annotations/labels_SUBSET.json`. An annotation without a shape is of the whole image."""
    classes = {category["id"]: category["name"] for category in document["categories"]}
    tags = defaultdict(list)
    for tag in document["annotations"]:
        has_shape = any(map(tag.get, ("bbox", "segmentation", "keypoints", "segments_info")))
        if not has_shape and tag.get("category_id") in classes:
            tags[tag["image_id"]].append(classes[tag["category_id"]])
    rows = [_row(image["file_name"], tags[image["id"]]) for image in document["images"]]
    return _labels(source, "COCO", rows, f"../images/{_stem(source).removeprefix('labels_')}")


def imagenet_classes(source: LabelFile) -> list[str]:
    """The names of the numbers in the lists beside `synsets.txt`. Empty for any other list."""
    synsets = source.beside("synsets.txt")
    if synsets and synsets.file.name != source.file.name:
        return synsets.read_text().rstrip("\n").split("\n")
    meta = source.beside("dataset_meta.json")  # Datumaro writes this in its place, if asked to.
    document = json_records.load_document(meta) if meta else None
    classes = document.get("labels") if isinstance(document, dict) else None
    return list(map(str, classes)) if isinstance(classes, list) else []


def read_imagenet_list(source: LabelFile, classes: Sequence[str]) -> Labels:
    """`SUBSET.txt`, in which a line has an image's name and the numbers of its classes."""
    rows = []
    for number, line in enumerate(source.read_text().split("\n"), 1):
        match = _IMAGENET_LINE.fullmatch(line.strip())
        if not match:
            raise NoLabelsError(f"{source.title}, line {number} is not a name and class numbers.")
        indices = list(map(int, match["numbers"].split()))
        if any(index >= len(classes) for index in indices):
            raise InputError(
                f"{source.title}, line {number} has the class {max(indices)}, but synsets.txt has "
                f"{len(classes)} lines, which count from 0."
            )
        if line.strip():
            path = (match["stem"] or "") + match["rest"]
            rows.append(_row(path, (classes[index] for index in indices)))
    return _labels(source, "ImageNet lists", rows, "images")


def read_open_images(source: LabelFile, text: str) -> Labels:
    """A row for each label that was checked. Its confidence is 0 if it does not apply."""
    names: dict[str, str] = {}
    for prefix in ("", "oidv6-", "oidv7-"):
        if descriptions := source.beside(f"{prefix}class-descriptions.csv"):
            records = read_records(descriptions.read_text(), descriptions.title, ",")
            names |= {cells[0]: cells[-1] for _, _, cells in records if cells and cells[-1]}
    tags: dict[str, list[str]] = {}
    for _, _, cells in list(read_records(text, source.title, ","))[1:]:
        if cells:
            labels = tags.setdefault(cells[0], [])
            if len(cells) > 3 and flag_value(cells[3]) is not False:
                labels.append(names.get(cells[2], cells[2]))
    rows = [_row(image, labels) for image, labels in tags.items()]
    subset = _stem(source).partition("-annotations")[0]
    return _labels(source, "Open Images", rows, f"../images/{subset}")


def read_voc(lists: Sequence[LabelFile]) -> Labels | None:
    """`SUBSET.txt` has the images, and `CLASS_SUBSET.txt` has -1 for each that lacks the class."""
    by_stem = {_stem(each): each for each in lists}
    subsets = [stem for stem in by_stem if any(name.endswith(f"_{stem}") for name in by_stem)]
    if "train" in subsets and "trainval" in subsets:
        subsets.remove("trainval")
    rows = []
    for subset in subsets:
        tags = _voc_tags(by_stem, subset)
        rows += [_row(name, labels, split_named(subset)) for name, labels in tags.items()]
    if not any(row.labels for row in rows):
        return None
    return _labels(lists[0], "Pascal VOC", rows, "../../JPEGImages")


def _voc_tags(by_stem: Mapping[str, LabelFile], subset: str) -> dict[str, list[str]]:
    names = by_stem[subset].read_text().split("\n") if by_stem[subset].file.size else []
    tags: dict[str, list[str]] = {name.strip(): [] for name in names if name.strip()}
    for stem, source in by_stem.items():
        if stem.endswith(f"_{subset}") and source.file.size:
            for line in source.read_text().split("\n"):
                *words, flag = line.split() or [""]
                labels = tags.setdefault(" ".join(words), []) if words else []
                if flag in ("0", "1"):  # With 0, the object is there, but hard to see.
                    labels.append(stem.removesuffix(f"_{subset}"))
    return tags


def _stem(source: LabelFile) -> str:
    return posixpath.splitext(posixpath.basename(source.file.name))[0]


def _row(path: object, names: Iterable[object], split: str = "") -> Row:
    labels = label_set(*(str(name).strip() for name in names))
    return Row(str(path), labels, split, problem=None if labels else UNTAGGED)


def _labels(source: LabelFile, kind: str, rows: list[Row], image_folder: str) -> Labels:
    if not any(row.labels for row in rows):
        raise NoLabelsError(
            f"{source.title} has no label of a whole image. Boxes and other shapes give no labels."
        )
    return Labels(format=kind, rows=rows, image_folder=image_folder, is_export=True)

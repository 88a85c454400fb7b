"""FiftyOne's JSON exports, as tables. Its class folders and its CSV need no reader of their own."""

from dataclasses import replace
from typing import Any

from pixkiln.tasks.data.formats import json_records
from pixkiln.tasks.data.formats.records import LabelFile, Labels, split_named
from pixkiln.tasks.data.formats.tables import read_table
from pixkiln.tasks.data.manifest import NOT_ANNOTATED

_USUAL_FIELD = "ground_truth"


def is_classification(document: dict[str, Any]) -> bool:
    return "classes" in document and isinstance(document.get("labels"), dict)


def read_classification(source: LabelFile, document: dict[str, Any]) -> Labels:
    """`labels.json`, whose keys are the names in `data/` without their suffixes."""
    classes = dict(enumerate(document["classes"] or ()))

    def named(label: Any) -> Any:
        if isinstance(label, list):
            return list(map(named, label))
        label = label["label"] if isinstance(label, dict) else label
        return classes[label] if classes and label is not None else label

    manifest = source.beside("data.json")  # It takes the place of the images.
    paths = json_records.load_document(manifest) if manifest else {}
    records = [
        {"path": paths.get(key, key), "label": named(label)}
        for key, label in document["labels"].items()
    ]
    return replace(_read(source, records, ["label"]), image_folder="data")


def is_dataset(document: dict[str, Any]) -> bool:
    samples = document.get("samples")
    first = samples[0] if isinstance(samples, list) and samples else None
    return isinstance(first, dict) and "_media_type" in first


def read_dataset(source: LabelFile, document: dict[str, Any]) -> Labels:
    """`samples.json`, which has all fields. Its splits are among the samples' tags."""
    records = []
    fields = {}
    for sample in document["samples"]:
        record = {"path": sample["filepath"]}
        for name, value in sample.items():
            kind = value.get("_cls") if isinstance(value, dict) else None
            if kind == "Classification":
                record[name] = fields[name] = value.get("label")
            elif kind == "Classifications":
                record[name] = fields[name] = [each["label"] for each in value["classifications"]]
            elif isinstance(value, str) and name != "filepath" and not name.startswith("_"):
                record[name] = value
        for split in filter(None, map(split_named, sample.get("tags") or ())):
            record.setdefault("split", split)
        records.append(record)
    return _read(source, records, [_USUAL_FIELD] if _USUAL_FIELD in fields else list(fields))


def _read(source: LabelFile, records: list[dict[str, Any]], fields: list[str]) -> Labels:
    table = json_records.as_table(source, records)
    label_columns = [index for index, name in enumerate(table.header) if name in fields]
    table = replace(
        table, format="FiftyOne", path_column=0, label_columns=label_columns, no_label=NOT_ANNOTATED
    )
    return replace(read_table(source, table), is_export=True)

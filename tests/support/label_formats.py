"""One small dataset, as each labelling tool exports it. Each function returns files by name."""

import io
import json
import zipfile

import openpyxl
import pyarrow
from pyarrow import parquet

from tests.support.images import picture

CLASSES = ["rust", "scab"]
IMAGES = [
    (split, f"{index}.png", CLASSES[index % 2], picture(index + 10 * (split == "test")))
    for split in ("train", "test")
    for index in range(4)
]
"""Each image's split, name, label and content. The two splits use the same names."""


def lines(*rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows).encode()


def zipped(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(content := io.BytesIO())
    return content.getvalue()


def parquet_file(columns, features=None, codec="snappy"):
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if features else None
    table = pyarrow.table(columns).replace_schema_metadata(metadata)
    parquet.write_table(table, content := io.BytesIO(), row_group_size=3, compression=codec)
    return content.getvalue()


def annotation(*choices, cancelled=False, control="disease"):
    result = {"type": "choices", "from_name": control, "value": {"choices": list(choices)}}
    return {"was_cancelled": cancelled, "result": [result] if choices else []}


def _images(pattern):
    return {
        pattern.format(split=split, name=name, label=label): content
        for split, name, label, content in IMAGES
    }


def _in(wanted):
    return [(name, label) for split, name, label, _ in IMAGES if split == wanted]


def hugging_face_folder():
    records = (json.dumps({"file_name": f"b1/{n}", "label": label}) for n, label in _in("test"))
    return _images("{split}/b1/{name}") | {
        "train/metadata.csv": lines(
            ["file_name", "label"], *((f"b1/{n}", c) for n, c in _in("train"))
        ),
        "test/metadata.jsonl": "\n".join(records).encode(),
    }


def hugging_face_parquet(pattern="data/{}-00000-of-00001.parquet"):
    features = {"photo": {"_type": "Image"}, "disease": {"_type": "ClassLabel", "names": CLASSES}}
    files = {"README.md": b"Leaves"}
    for wanted in ("train", "test"):
        images = [image for image in IMAGES if image[0] == wanted]
        columns = {
            "photo": [{"bytes": content, "path": name} for _, name, _, content in images],
            "disease": [CLASSES.index(label) for _, _, label, _ in images],
        }
        files[pattern.format(wanted)] = parquet_file(columns, features)
    return files


def converted_parquet():
    return hugging_face_parquet("default/{}/0000.parquet")


def roboflow_folders():
    return _images("{split}/{label}/{split}{name}.rf.0a1b.png") | {
        "README.dataset.txt": b"# Leaves"
    }


def roboflow_csv():
    files = _images("{split}/{name}") | {"README.roboflow.txt": b"Leaves, v2\n"}
    for split in ("train", "test"):
        rows = [(name, 0, *(int(label == c) for c in CLASSES)) for name, label in _in(split)]
        header = ["filename", "Unlabeled", *CLASSES]
        files[f"{split}/_classes.csv"] = lines(header, *rows, separator=", ")
    return files


def kaggle_tables():
    files = _images("{split}_images/{name}")
    for split in ("train", "test"):
        files[f"{split}.csv"] = lines(["ImageId", "target"], *((n[0], c) for n, c in _in(split)))
    return files | {"sample_submission.csv": lines(["ImageId", "target"], [0, "rust"])}


def kaggle_folders():
    return _images("seg_{split}/seg_{split}/{label}/{name}") | {"seg_pred/1.png": picture(99)}


def repeated_split_folders():
    return _images("{split}/{split}/{label}/{name}")


def cvat_imagenet():
    return _images("{split}/{label}/{name}") | {"train/no_label/9.png": picture(99)}


def cvat_xml():
    images = "".join(
        f'<image name="{name}" subset="{split}"><tag label="{label}"/><box label="leaf"/></image>'
        for split, name, label, _ in IMAGES
    )
    xml = f"<annotations><meta><project/></meta>{images}</annotations>"
    return _images("images/{split}/{name}") | {"annotations.xml": xml.encode()}


def label_studio_json():
    tasks = [
        {"data": {"photo": f"/data/local-files/?d={split}/{name}"}, "annotations": [annotation(c)]}
        for split, name, c, _ in IMAGES
    ]
    return _images("{split}/{name}") | {"project-1.json": json.dumps(tasks).encode()}


def label_studio_json_min():
    records = [
        {
            "id": 1,
            "photo": f"/data/upload/3/0a1b2c3d-{split}{name}",
            "disease": c,
            "annotation_id": 5,
        }
        for split, name, c, _ in IMAGES
    ]
    return _images("{split}/{split}{name}") | {"project-1.json": json.dumps(records).encode()}


def label_studio_csv():
    rows = [(7, 1, label, f"/mnt/old/{split}/{name}") for split, name, label, _ in IMAGES]
    header = ["annotation_id", "annotator", "choice", "image"]
    return _images("{split}/{name}") | {"project-1.csv": lines(header, *rows)}


def excel():
    rows = [(f"{split}{name}", label, split) for split, name, label, _ in IMAGES]
    sheets = {"Notes": [["Week 3"]], "Labels": [["Leaves"], [], ["File", "Class", "Split"], *rows]}
    return _images("photos/{split}{name}") | {"labels.xlsx": workbook(**sheets)}


def list_files():
    files = _images("images/{split}/{name}")
    for split in ("train", "test"):
        rows = [(f"images/{split}/{name}", label) for name, label in _in(split)]
        files[f"{split}.txt"] = lines(*rows, separator=" ")
    return files


EXPORTS = [
    hugging_face_folder,
    hugging_face_parquet,
    converted_parquet,
    roboflow_folders,
    roboflow_csv,
    kaggle_tables,
    kaggle_folders,
    repeated_split_folders,
    cvat_imagenet,
    cvat_xml,
    label_studio_json,
    label_studio_json_min,
    label_studio_csv,
    excel,
    list_files,
]

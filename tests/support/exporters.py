"""Writes one small dataset with other people's libraries, in each format that they offer.

It runs in their environments: `python exporters.py FOLDER LIBRARY...`. FOLDER has the images and
`samples.json`, a list of each image's path, split, label and tags. An export goes into a folder
that is named after its library and format. If that name ends in "tags", those are the labels.
"""

import json
import shutil
import sys
from pathlib import Path

ROOT = Path(sys.argv[1])
SAMPLES = json.loads((ROOT / "samples.json").read_text())
CLASSES = sorted({sample["label"] for sample in SAMPLES})
SPLITS = ("train", "test")


def in_split(split):
    return [sample for sample in SAMPLES if sample["split"] == split]


def export_datasets():
    import datasets

    def build(column, kind):
        features = datasets.Features({"image": datasets.Image(), column: kind})
        parts = {}
        for split in SPLITS:
            rows = [{"image": each["path"], column: each[column]} for each in in_split(split)]
            parts[split] = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
            parts[split] = parts[split].map(features=features)
        return datasets.DatasetDict(parts)

    names = datasets.ClassLabel(names=CLASSES)
    data = build("label", names)
    data.save_to_disk(ROOT / "datasets-disk", num_shards={"train": 2, "test": 1})
    build("tags", datasets.List(names)).save_to_disk(ROOT / "datasets-disk-tags")
    saved = datasets.load_from_disk(ROOT / "datasets-disk")
    saved.filter(lambda row: row["label"] == 0)  # This leaves files in the saved folder.
    with_names = build("label", datasets.Value("string"))
    for split in SPLITS:
        saved[split].to_parquet(ROOT / f"datasets-parquet/{split}.parquet")
        data[split].to_parquet(ROOT / f"datasets-parquet-paths/{split}.parquet")
        with_names[split].to_csv(ROOT / f"datasets-csv/{split}.csv")
        with_names[split].to_json(ROOT / f"datasets-json/{split}.jsonl")


def export_datumaro():
    import datumaro
    import numpy

    def build(labels_of):
        items = [
            datumaro.DatasetItem(
                id=Path(sample["path"]).stem,
                subset=sample["split"],
                media=datumaro.Image.from_file(sample["path"]),
                annotations=[datumaro.Label(CLASSES.index(name)) for name in labels_of(sample)],
            )
            for sample in SAMPLES
        ]
        return datumaro.Dataset.from_iterable(items, categories=CLASSES)

    single, several = build(lambda sample: [sample["label"]]), build(lambda sample: sample["tags"])
    for name in (
        *("imagenet_with_subset_dirs", "imagenet_txt", "cvat", "datumaro", "coco", "coco_labels"),
        *("voc", "voc_classification", "open_images"),
    ):
        single.export(str(ROOT / f"datumaro-{name}"), name, save_media=True)
        several.export(str(ROOT / f"datumaro-{name}-tags"), name, save_media=True)
    for name in ("imagenet", "arrow", "datumaro_binary", "cifar", "mnist_csv"):
        single.export(str(ROOT / f"datumaro-{name}"), name, save_media=True)
    for name in ("imagenet_txt", "voc"):
        single.export(
            str(ROOT / f"datumaro-{name}-meta"), name, save_media=True, save_dataset_meta=True
        )

    for item in list(single):
        single.put(
            item.wrap(media=datumaro.Image.from_numpy(numpy.resize(item.media.data, (28, 28))))
        )
    single.export(str(ROOT / "datumaro-mnist"), "mnist", save_media=True)


def export_webdataset():
    import webdataset

    fields = {
        "cls": lambda sample: {"cls": CLASSES.index(sample["label"]), "txt": "A caption."},
        "json": lambda sample: {"json": {"label": sample["label"], "width": 16}},
        "json-tags": lambda sample: {"json": {"labels": sample["tags"]}},
        "txt": lambda sample: {"txt": sample["label"]},
    }
    for name, fields_of in fields.items():
        folder = ROOT / f"webdataset-{name}"
        folder.mkdir()
        suffix = "tar.gz" if name == "json" else "tar"
        for split in SPLITS:
            with webdataset.ShardWriter(f"{folder}/{split}-%06d.{suffix}", 4, verbose=0) as shards:
                for number, sample in enumerate(in_split(split)):
                    image = Path(sample["path"]).read_bytes()
                    shards.write({"__key__": f"{number % 4:05}", "png": image, **fields_of(sample)})
    (ROOT / "webdataset-cls/classnames.txt").write_text("\n".join(CLASSES))


def export_label_studio():
    from label_studio_sdk.converter import Converter

    answers = {
        "choice": lambda sample: {"choices": [sample["label"]]},
        "defect-tags": lambda sample: {"choices": sample["tags"]},
        "taxonomy": lambda sample: {"taxonomy": [["part", sample["label"]]]},
    }
    for name, answer_of in answers.items():
        control, kind = name.removesuffix("-tags"), next(iter(answer_of(SAMPLES[0])))
        tasks = []
        for number, sample in enumerate(SAMPLES, 1):
            result = {"from_name": control, "to_name": "image", "type": kind}
            result["value"] = answer_of(sample)
            annotation = {
                "id": number,
                "completed_by": 1,
                "result": [result] * bool(result["value"][kind]),
            }
            address = f"/data/local-files/?d={Path(sample['path']).relative_to(ROOT)}"
            data = {"image": address, "label": "old"}
            tasks.append({"id": number, "data": data, "annotations": [annotation]})
        tag = kind.title()
        choices = "".join(f'<Choice value="{each}"/>' for each in CLASSES)
        config = f'<{tag} name="{control}" toName="image">{choices}</{tag}>'
        converter = Converter(f'<View><Image name="image" value="$image"/>{config}</View>', None)
        source = ROOT / "tasks.json"
        source.write_text(json.dumps(tasks))
        for export in ("JSON", "JSON_MIN", "CSV", "TSV"):
            folder = ROOT / f"label_studio-{export}-{name}"
            converter.convert(str(source), str(folder), export, is_dir=False)
            shutil.copytree(ROOT / "images", folder / "images")


for library in sys.argv[2:]:
    globals()[f"export_{library}"]()

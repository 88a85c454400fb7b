"""One dataset, as the real libraries write it in each of their formats for classification."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.data import checks
from pixkiln.tasks.data.decoding import content_digest
from pixkiln.tasks.data.manifest import used
from tests.support.data import look
from tests.support.images import picture, write
from tests.support.label_formats import zipped
from tests.support.tools import tool_python

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("home")]
SCRIPT = Path(__file__).parents[1] / "support/exporters.py"
CLASSES = ["dent", "rust, severe", "scab"]
TAGS = [CLASSES[:2], CLASSES[2:], []]


def export(need, folder, environment, *libraries):
    """Returns the samples. One name has a space, and one class a comma."""
    samples = []
    for number in range(12):
        name = f"images/{'shelf 7' if number == 7 else number}.png"
        write(folder, {name: picture(number)})
        split = "train" if number < 6 else "test"
        labels = {"label": CLASSES[number % 3], "tags": TAGS[number % 3]}
        samples.append({"path": str(folder / name), "split": split, **labels})
    (folder / "samples.json").write_text(json.dumps(samples))
    command = [tool_python(need, environment), "-P", SCRIPT, folder, *libraries]
    subprocess.run(command, check=True, env=os.environ | {"HF_HOME": str(folder / "cache")})
    return samples


def understood(dataset, has_splits=True, **flags):
    scan = look(dataset, **flags)
    assert not checks.bad_files(scan) + scan.findings.errors, dataset
    return {(e.digest, e.labels, has_splits and e.split == "test") for e in used(scan.entries)}


def expected(samples, name, has_splits=True):
    return {
        (
            content_digest(Path(each["path"]).read_bytes()),
            tuple(each["tags"]) if name.endswith("tags") else (each["label"],),
            has_splits and each["split"] == "test",
        )
        for each in samples
    }


def test_each_export_of_datasets_datumaro_and_webdataset_gives_the_same_dataset(need, tmp_path):
    samples = export(need, tmp_path, "exporters", "datasets", "datumaro", "webdataset")
    exports = {path.name: path for path in tmp_path.glob("*-*")}
    for name in ("arrow", "datumaro_binary", "cifar", "mnist_csv"):
        with pytest.raises(InputError, match='with Datumaro to the format "datumaro"'):
            look(exports.pop(f"datumaro-{name}"))
    assert look(exports.pop("datumaro-mnist")).classes == CLASSES

    name = "datumaro-imagenet"  # It has no splits.
    assert understood(exports.pop(name), False) == expected(samples, name, False)
    name = "datumaro-imagenet_with_subset_dirs-tags"
    assert "give --multi-label" in checks.too_many_bad(look(exports[name]), 0.1)[0]
    assert understood(exports.pop(name), multi_label=True) == expected(samples, name)
    name = "datumaro-open_images-tags"  # It does not list an image without a tag.
    assert understood(exports.pop(name)) == expected([s for s in samples if s["tags"]], name)

    assert len(exports) == 28
    for name, folder in exports.items():
        assert understood(folder) == expected(samples, name), name
        if not name.endswith(("paths", "csv", "datasets-json")):  # These name files outside.
            files = filter(Path.is_file, folder.rglob("*"))
            content = zipped({str(file.relative_to(tmp_path)): file.read_bytes() for file in files})
            archive = write(tmp_path, {f"{name}.zip": content}) / f"{name}.zip"
            assert understood(archive) == expected(samples, name), archive


def test_each_export_of_label_studios_converter_gives_the_same_dataset(need, tmp_path):
    samples = export(need, tmp_path, "label-studio", "label_studio")
    exports = list(tmp_path.glob("label_studio-*"))
    assert len(exports) == 12
    for folder in exports:
        flags = {}
        if folder.name.endswith("tags") and "JSON-" not in folder.name:
            with pytest.raises(InputError, match=r"as in --label-column defect\."):
                look(folder)
            flags = {"label_column": "defect"}
        assert understood(folder, False, **flags) == expected(samples, folder.name, False), folder

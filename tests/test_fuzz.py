"""Each parser gets a valid sample with random edits, and must succeed or raise `InputError`."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pixkiln.model_zoo.card import read_card
from pixkiln.model_zoo.errors import InputError
from pixkiln.model_zoo.events import parse
from pixkiln.tasks.config.documents import read_document, validate_model
from pixkiln.tasks.config.parameters import TrainParameters
from pixkiln.tasks.config.settings import Settings, load_settings, read_hostfile
from pixkiln.tasks.config.specs import DatasetSpec
from pixkiln.tasks.data.formats.fetch import fetch_source
from pixkiln.tasks.data.reading import read_dataset
from pixkiln.tasks.jobs.attempt_log import diagnose
from tests.support.images import write
from tests.support.label_formats import annotation, hugging_face_parquet, workbook

INSERTIONS = [
    b"",
    *(bytes([byte]) for byte in b"\0\n\r\t \"'\\,;:=#[]{}&*!|>-.~/%@\xff\xfe"),
    b"\xef\xbb\xbf",
    b"null",
    b"true",
    b"nan",
    b"1e999",
    b"9" * 5000,
    b"[" * 1100,
    b"[]",
    b"{}",
    b"2026-13-45",
    b"!!binary",
    b"!!timestamp ",
    b"<<: *a",
    b"~no such user/",
    b"\\u0000",
    b"\\ud800",
]
# An edit is a relative position, the number of bytes to delete there, and the bytes to insert.
EDIT = st.tuples(st.floats(0, 1), st.integers(0, 12), st.sampled_from(INSERTIONS))


def read_settings(_):
    site = load_settings()
    site.trust_networks()
    return [*map(site.recipe, site.recipes), *map(site.any_target, site.targets)]


def read_config(path):
    return validate_model(TrainParameters, read_document(path))


def read_labels(path):
    write(path.parent, dict.fromkeys(["a/1.png", "b/2,.png"], b"image"))
    site = Settings()
    return read_dataset(fetch_source(str(path), site), DatasetSpec(), site.limits)


def read_log(path):
    text = path.read_text(errors="replace")
    return diagnose(text, 1), parse(text)


SAMPLES = {
    "labels.csv": (
        read_labels,
        b'path,label,group,split\na/1.png,cat,g1,train\n"b/2,.png",dog,,test\n',
    ),
    "classes.csv": (read_labels, b"id;cat;dog\n1;1;0\n2,;0;1\n"),
    "list.txt": (read_labels, b"a/1.png cat\na/1.png cat\n"),
    "choices.csv": (read_labels, b'annotator,choice,image\n1,"{""choices"": [""a""]}",a/1.png\n'),
    "labels.jsonl": (read_labels, b'{"file": "a/1.png", "tags": ["a", 2], "split": "val"}\n' * 2),
    "tasks.json": (
        read_labels,
        json.dumps([{"data": {"image": "/x/1.png"}, "annotations": [annotation("a")]}]).encode(),
    ),
    "fiftyone.json": (read_labels, b'{"classes": ["a", "b"], "labels": {"1": [0, {"label": 1}]}}'),
    "coco.json": (
        read_labels,
        b'{"categories": [{"id": 1, "name": "a"}], "images": [{"id": 1, "file_name": "1.png"}], '
        b'"annotations": [{"image_id": 1, "category_id": 1}]}',
    ),
    "annotations.xml": (
        read_labels,
        b'<?xml version="1.0" encoding="utf-8"?><annotations><image name="a/1.png" subset="val">'
        b'<tag label="cat"/></image></annotations>',
    ),
    "labels.xlsx": (read_labels, workbook(Labels=[["path", "label"], ["a/1.png", "cat"]])),
    "train.parquet": (read_labels, hugging_face_parquet("{}")["train"]),
    "run.json": (
        read_config,
        b'{"dataset": "digits", "lr": 0.1, "include": ["*"], "group_by": "(a)"}',
    ),
    "run.yaml": (
        read_config,
        b"dataset: &a digits\nepochs: 3\ninclude:\n  - *a\ngroup_by: (a{2})\n",
    ),
    "pixkiln.toml": (
        read_settings,
        (Path(__file__).parent / "stored/0.1/pixkiln.toml").read_bytes(),
    ),
    "hostfile": (read_hostfile, b"one slots=8\nme@two slots=4 # old\n"),
    "model.json": (
        lambda path: read_card(path.parent),
        b'{"format_version": 1, "network": "a", "small_stem": false, "classes": ["a"], '
        b'"preprocessing": {"size": 4, "mean": [0], "std": [1], "views": "plain"}, '
        b'"weights_sha256": "", "provenance": {}}',
    ),
    "attempt.log": (
        read_log,
        b"rank : 1 (local_rank: 1)\n exitcode : -9\n"
        b'@pixkiln {"kind": "stopped", "time": 1, "step": 2}',
    ),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_each_sample_is_valid_before_it_is_edited(home, name):
    read, content = SAMPLES[name]
    (home / name).write_bytes(content)
    assert read(home / name)


# PyYAML is slow on deeply nested input, and the other two are slow to open.
FUZZ_CASES = [
    pytest.param(name, marks=pytest.mark.full)
    if name.endswith((".yaml", ".xlsx", ".parquet"))
    else name
    for name in SAMPLES
]


@pytest.mark.filterwarnings("ignore:Possible nested set")
@pytest.mark.parametrize("name", FUZZ_CASES)
@settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(EDIT, min_size=1, max_size=3))
def test_no_input_gives_a_traceback(home, name, edits):
    read, content = SAMPLES[name]
    for position, deleted, inserted in edits:
        start = int(position * len(content))
        content = content[:start] + inserted + content[start + deleted :]
    (home / name).write_bytes(content)
    with suppress(InputError):
        read(home / name)

"""Models with a label store, made without training, and the commands that fill it."""

import csv
import tempfile
from dataclasses import replace
from pathlib import Path

from pixkiln.model_zoo.atomic import write_json
from pixkiln.model_zoo.card import CARD_FILE, read_card
from pixkiln.tasks.data.manifest import MANIFEST_FILE, write_manifest
from pixkiln.tasks.labels.store import LabelStore
from pixkiln.tasks.labels.training import labels_for_training
from pixkiln.tasks.registry import connection
from pixkiln.tasks.registry.registry import Registry
from pixkiln.tasks.registry.runs import Runs
from pixkiln.tasks.registry.version import TARGET_TAG, WEIGHTS_TAG
from tests.support.commands import command_json
from tests.support.data import look
from tests.support.models import make_model


def make_champion(name, entries=(), *, classes=("blue", "red"), multi_label=False):
    """A new version that promises 95%, and has these entries in its manifest."""
    mlflow = connection.client()
    number = len(Registry().list_versions(name)) + 1
    job = {"job_key": str(number), "title": "job", "parameters": {}, "tags": {}}
    run = Runs().open(model=name, artifact_root=None, **job)
    with tempfile.TemporaryDirectory() as scratch:
        model = make_model(Path(scratch, "model/artifacts/model"), classes)
        write_json(model / CARD_FILE, replace(read_card(model), multi_label=multi_label).to_json())
        write_manifest(Path(scratch, MANIFEST_FILE), entries)
        mlflow.log_artifacts(run, scratch)
    connection.create_if_missing(lambda: mlflow.create_registered_model(name))
    mlflow.create_model_version(name, "model", run, {WEIGHTS_TAG: run, TARGET_TAG: "0.95"})
    mlflow.set_registered_model_alias(name, "champion", str(number))
    return Registry().require(name, "champion")


def write_table(path, rows):
    """`rows` are dicts, or pairs of a path and a label."""
    rows = [row if isinstance(row, dict) else {"path": row[0], "label": row[1]} for row in rows]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def add(name, source, *flags, by="inspector"):
    return command_json("labels", "add", name, source, "--by", by, *flags)


def look_with_labels(name, dataset, **parameters):
    """The dataset as the model's next training would scan it."""
    stored = labels_for_training(name, LabelStore(name).read(), Registry())
    return look(dataset, scan_options={"stored": stored}, **parameters)

"""Prediction's steps without Prefect, and its outputs as a user would read them."""

import csv
import json
import uuid
from pathlib import Path

from pyarrow import parquet

from pixkiln.tasks._parameters import PredictParameters
from pixkiln.tasks._predictions.output import Index, Output
from pixkiln.tasks._predictions.planning import plan
from pixkiln.tasks._predictions.publishing import publish
from pixkiln.tasks._predictions.scorer import Scorer
from pixkiln.tasks._predictions.todo import left_by_shard, work_through
from pixkiln.tasks._settings import load_settings


def predict(model, images, output, after_listing=lambda: None, on_part=lambda _: None, **more):
    sources = list(map(str, images if isinstance(images, list) else [images]))
    given, limits = PredictParameters(images=sources, model="-", **more), load_settings().limits
    output = Output(str(output))
    output.check()
    index = output.read_index() or Index()
    index.attempt = index.run = uuid.uuid4().hex[:8]
    output.write_index(index)
    work = plan(output, index.attempt, model, given, limits)
    after_listing()
    for todos in left_by_shard(output, index.attempt).values():
        work_through(output, todos, Scorer(model, given.top_k, limits, index.run), on_part)
    return publish(work).result


def counts(result):
    found = result if isinstance(result, dict) else vars(result)
    parts = tuple(found[key] for key in ("scored", "reused", "ignored", "failed"))
    assert sum(parts) == found["listed"]
    return parts


def rows_in(path):
    path = Path(path)
    if path.suffix == ".csv":
        with path.open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))
    if path.suffix == ".jsonl":
        return list(map(json.loads, path.read_text().splitlines()))
    return parquet.read_table(path).to_pylist()

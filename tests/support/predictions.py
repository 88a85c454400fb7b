"""Prediction's steps without Prefect, and its outputs as a user would read them."""

import csv
import json
import uuid
from pathlib import Path

from pyarrow import parquet

from pixkiln.tasks._config.parameters import PredictParameters
from pixkiln.tasks._config.settings import load_settings
from pixkiln.tasks._inference.output import Output
from pixkiln.tasks._inference.pending import pending_by_shard, score_chunks
from pixkiln.tasks._inference.planning import plan
from pixkiln.tasks._inference.predictor import FilePredictor
from pixkiln.tasks._inference.publishing import publish


def predict(model, images, output, after_listing=lambda: None, on_part=lambda _: None, **more):
    sources = list(map(str, images if isinstance(images, list) else [images]))
    params, limits = PredictParameters(images=sources, model="-", **more), load_settings().limits
    output = Output(str(output))
    output.check()
    run = uuid.uuid4().hex
    output.begin_attempt(run, model.title)
    work = plan(output, output.attempt, model, params, limits)
    after_listing()
    for todos in pending_by_shard(output, output.attempt).values():
        score_chunks(output, todos, FilePredictor(model, params.top_k, limits, run), on_part)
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

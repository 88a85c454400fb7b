"""Running batch prediction without Prefect, and reading its output as a user would."""

import csv
import json
import uuid
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

from pyarrow import parquet

from pixkiln.tasks.config.parameters import PredictParameters
from pixkiln.tasks.config.settings import load_settings
from pixkiln.tasks.evaluation import scorer
from pixkiln.tasks.prediction import predictor as predictor_module
from pixkiln.tasks.prediction.output import Output
from pixkiln.tasks.prediction.pending import pending_by_shard, score_chunks
from pixkiln.tasks.prediction.planning import plan_prediction
from pixkiln.tasks.prediction.predictor import FilePredictor, decode
from pixkiln.tasks.prediction.publishing import publish_with_repair
from pixkiln.tasks.prediction.scoring import score_pending


def predict(model, images, output, **options):
    return predict_and_report(model, images, output, **options).result


def predict_and_report(model, images, output, onnx=False, helpers=False, **options):
    """Run the steps of the predict flow. `images` is one source, or a list of them.

    The flow converts each model for ONNX Runtime, and decodes in helper processes. That would take
    most of a small test's time, so here it needs `onnx` and `helpers`.
    """
    with nullcontext() if onnx else without_onnx(), nullcontext() if helpers else _decoding_here():
        return _run_steps(model, images, output, **options)


def without_onnx():
    """In this block, torch runs the models that predict in this process."""
    return mock.patch.object(scorer, "load_engine", return_value=None)


def _run_steps(
    model, images, output, after_listing=lambda: None, on_part=lambda _: None, **options
):
    sources = images if isinstance(images, list) else [images]
    options |= {"model": "-", "output": str(output)}
    params = PredictParameters(images=[str(source) for source in sources], **options)
    limits = load_settings().limits
    run = uuid.uuid4().hex

    output = Output(str(output))
    output.check(append=params.append)
    output.begin_attempt(run, model.title)
    plan = plan_prediction(output, model, params, limits)
    after_listing()
    if params.target == "local":
        predictor = FilePredictor(model, params.top_k, limits, run)
        for chunks in pending_by_shard(output, output.attempt).values():
            score_chunks(output, chunks, predictor, on_part)
    elif plan.waiting:
        score_pending(plan, [])
    return publish_with_repair(plan)


def _decoding_here():
    def pool(preprocessing, processes):
        return nullcontext(lambda images: [decode(image, preprocessing) for image in images])

    return mock.patch.object(predictor_module, "decoder_pool", pool)


def counts(result):
    """The files scored, reused, ignored and failed, from a result or from its JSON form."""
    fields = result if isinstance(result, dict) else vars(result)
    file_counts = tuple(fields[key] for key in ("scored", "reused", "ignored", "failed"))
    assert sum(file_counts) == fields["listed"]
    return file_counts


def rows_in(path):
    path = Path(path)
    if path.suffix == ".csv":
        with path.open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in path.read_text().splitlines()]
    return parquet.read_table(path).to_pylist()

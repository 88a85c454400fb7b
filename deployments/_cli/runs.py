"""The commands that run a flow in this process."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter
from pydantic import BaseModel

from pixkiln.deployments._cli.flags import flags_from
from pixkiln.deployments._cli.output import Json, columns, show
from pixkiln.model_zoo._errors import InputError, PixkilnError
from pixkiln.tasks._config.documents import read_document, validate_model
from pixkiln.tasks._config.parameters import EvaluateParameters, PredictParameters, TrainParameters

Config = Annotated[
    Path | None, Parameter(help="A JSON, TOML or YAML file of these parameters. Flags win over it.")
]


@flags_from(TrainParameters)
def train(*, config: Config = None, json: Json = False, **values: Any) -> None:
    """Train a classifier, score it, register it, and promote it if it beats the champion.

    Examples:
      pixkiln train --dataset digits
      pixkiln train --dataset ./tiles --model resnet50 --pretrained --output run
      pixkiln train --target clore --gpu-type "RTX 4090" --max-price 0.50 --budget 2
    """
    stored = read_document(config) if config else {}
    if config and not stored:
        raise InputError(f"{config} is empty.")
    stored = {key.strip().replace("-", "_"): value for key, value in stored.items()}
    where = f"{config} and the flags: " if config else ""
    params = validate_model(TrainParameters, stored | values, where)

    from pixkiln.tasks._launch.jobs import jobs_folder
    from pixkiln.tasks._preflight.request import check_request, prechecked

    def check() -> None:
        absolute = validate_model(TrainParameters, absolute_paths(params))
        prechecked.set(check_request(absolute, typed_dataset=params.dataset))

    result = _run_flow("train", params, check)
    if result.skipped:
        show(json, asdict(result), result.dry_run or f"Skipped. {result.reason}")
        return
    show(
        json,
        asdict(result),
        f"{result.model_uri}: accuracy {result.accuracy:.2%}, macro-F1 {result.macro_f1:.2%}, "
        f"trained in {result.train_seconds:.1f} s"
        + ("." if result.cost_usd is None else f", for ${result.cost_usd:.2f}."),
        f"{'It is the champion' if result.promoted else 'It is the challenger'}. {result.reason}",
        f"Report: {Path(params.output or jobs_folder() / result.job_id) / 'report.html'}",
    )


@flags_from(EvaluateParameters)
def evaluate(*, json: Json = False, **values: Any) -> None:
    """Score a model on labelled images that it was not trained on.

    Example:
      pixkiln evaluate --dataset ./new-tiles --model tiles@challenger
    """
    params = validate_model(EvaluateParameters, values)

    from pixkiln.tasks._datasets.sources.fetch import check_dataset
    from pixkiln.tasks._models.references import resolve

    def check() -> None:
        check_dataset(params.dataset)
        resolve(params.model, params.weights)

    result = _run_flow("evaluate", params, check)
    rows = [
        (name, c["count"], *(f"{c[key]:.1%}" for key in ("precision", "recall", "f1")))
        for name, c in result.per_class.items()
    ]
    show(
        json,
        asdict(result),
        *columns([("class", "images", "precision", "recall", "F1"), *rows]),
        f"Accuracy {result.accuracy:.2%}, top-5 {result.top5_accuracy:.2%}, "
        f"macro-F1 {result.macro_f1:.2%} on {result.count:,} images.",
    )


@flags_from(PredictParameters)
def predict(*, json: Json = False, **values: Any) -> int:
    """Label images. Without --output it prints the labels at once, and starts no server.

    Examples:
      pixkiln predict dog.jpg --model cifar10
      pixkiln predict s3://photos/new --model tiles --output labels.csv
    """
    params = validate_model(PredictParameters, values)

    from pixkiln.tasks._inference.listing import open_sources
    from pixkiln.tasks._inference.output import Output
    from pixkiln.tasks._models.references import resolve

    if not (output := params.output):
        return _predict_at_once(params, json)

    def check() -> None:
        open_sources(params.images)
        Output(output).check()
        resolve(params.model, params.weights)

    r = _run_flow("predict", params, check)
    counts = f"{r.scored:,} scored, {r.reused:,} reused, {r.ignored:,} ignored, {r.failed:,} failed"
    show(json, asdict(r), f"{r.output}: {counts}.")
    return 0


def _predict_at_once(params: PredictParameters, json: bool) -> int:
    from pixkiln.deployments._stack.connect import use_servers
    from pixkiln.tasks._config.settings import load_settings
    from pixkiln.tasks._inference.listing import stream_files
    from pixkiln.tasks._inference.predictor import FilePredictor
    from pixkiln.tasks._inference.summary import RowStats
    from pixkiln.tasks._models.references import resolve

    if params.shards > 1:
        raise InputError("--shards needs an --output that every worker can reach.")
    use_servers()
    limits, tally = load_settings().limits, RowStats("")
    with redirect_stdout(sys.stderr):
        model = resolve(params.model, params.weights)
        scored = FilePredictor(model, params.top_k, limits).predict(
            stream_files(params.images, limits)
        )
        rows = list(tally.passing([list(scored)]))
    if not rows:
        raise InputError(f"There is no image in {', '.join(params.images)}.")
    result = tally.result(model.version)
    lines = (
        (row.path, f"error: {row.error}" if row.error else f"{row.label} ({row.confidence:.1%})")
        for row in rows
    )
    show(json, asdict(result) | {"predictions": [row.record() for row in rows]}, *columns(lines))
    return 0 if result.scored else 1


def _run_flow(name: str, params: BaseModel, check: Callable[[], object]) -> Any:
    """`check` runs first, so that a typing mistake neither waits for a server nor leaves a run."""
    from pixkiln.deployments._stack.connect import prefect_server

    def check_and_import() -> None:
        check()
        import pixkiln.flows  # noqa: F401

    with redirect_stdout(sys.stderr), prefect_server(check_and_import):
        from pixkiln import flows

        state = getattr(flows, name)(**absolute_paths(params), return_state=True)
        if state.is_cancelled():
            raise PixkilnError("The run was cancelled.")
        return state.result()


def absolute_paths(params: BaseModel) -> dict[str, Any]:
    """So that the run's parameters mean the same when they are read or retried elsewhere."""
    from pixkiln.tasks._datasets.sources.fetch import absolute_dataset
    from pixkiln.tasks._models.state_dicts import is_weights_file
    from pixkiln.tasks._storage.paths import local_path

    values = params.model_dump(exclude_unset=True)
    if "dataset" in values:
        values["dataset"] = absolute_dataset(values["dataset"])
    if "images" in values:
        values["images"] = [i if "://" in i else str(local_path(i)) for i in values["images"]]
    for key in ("output", "weights", "model"):
        text = values.get(key) or ""
        is_file = key == "weights" and is_weights_file(text)
        is_local = key == "output" and not text.startswith("s3://")
        if text and (is_local or is_file or text.startswith((".", "~"))):
            values[key] = str(local_path(text)) + ("/" if text.endswith("/") else "")
    return values

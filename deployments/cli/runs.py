"""The commands that run a flow in this process."""

import shlex
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from cyclopts import Parameter
from pydantic import BaseModel

from pixkiln import flows
from pixkiln.deployments.cli.options import Json, flags_from, format_columns, show
from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.tasks.config.analysis_parameters import CompareParameters, ReviewParameters
from pixkiln.tasks.config.documents import read_document, validate_model
from pixkiln.tasks.config.parameters import (
    EvaluateParameters,
    PredictParameters,
    TrainParameters,
    TuneParameters,
)
from pixkiln.tasks.runtime.text import format_list

if TYPE_CHECKING:
    from pixkiln.flows import EvaluateResult, TrainResult


Params = TypeVar("Params", bound=BaseModel)
Config = Annotated[
    Path | None, Parameter(help="A JSON, TOML or YAML file of these parameters. Flags override it.")
]


@flags_from(TrainParameters)
def train(*, config: Config = None, json: Json = False, **values: Any) -> None:
    """Train a classifier, score it, register it, and promote it if it beats the champion.

    The champion is a model's live version, which predict and evaluate load by the model's name.

    Examples:
      pixkiln train --dataset digits
      pixkiln train --dataset ./tiles --model resnet50 --pretrained --output run
      pixkiln train --target clore --gpu-type "RTX 4090" --max-price 0.50 --budget 2
    """
    params = _merge(TrainParameters, config, values)

    from pixkiln.deployments.cli import flow_inputs  # Imports numpy and httpx.

    result = run_flow("train", params, flow_inputs.check_train)
    show(json, asdict(result), *_training_summary(result, params))


@flags_from(TuneParameters)
def tune(*, config: Config = None, json: Json = False, **values: Any) -> None:
    """Search for better hyperparameters, and register the best model as train would.

    A parameter that you set is not tuned.
    To resume a search, run the same command again. To extend it, raise --trials.

    Examples:
      pixkiln tune --dataset ./tiles --trials 20
      pixkiln tune --dataset ./tiles --recipe finetune --time-limit-minutes 120 --no-promote
    """
    params = _merge(TuneParameters, config, values)

    # These import numpy and httpx.
    from pixkiln.deployments.cli import flow_inputs
    from pixkiln.tasks.reports.search import trial_table

    result = run_flow("tune", params, flow_inputs.check_tune)
    trials = []
    if result.trials:
        trials = [*format_columns(trial_table(result.trials)), f"Trial {result.best_trial} won."]
    lines = [*trials, *_training_summary(result, params)]
    if result.models_toml:
        lines += ["To retrain with these values, put them in models.toml:", result.models_toml]
    show(json, asdict(result), *lines)


def _merge(model: type[Params], config: Path | None, flags: dict[str, Any]) -> Params:
    if not config:
        return validate_model(model, flags)
    return validate_model(model, _read_config(config) | flags, f"{config} and the flags: ")


def _read_config(path: Path) -> dict[str, Any]:
    """Read parameters from a file. A key may be spelt with dashes, like its flag."""
    document = read_document(path)
    if not document:
        raise InputError(f"{path} is empty.")
    return {key.strip().replace("-", "_"): value for key, value in document.items()}


def _training_summary(result: "TrainResult", params: TrainParameters) -> list[str]:
    from pixkiln.tasks.jobs.jobs import jobs_folder  # Slow to import.

    if result.skipped:
        return [result.dry_run or f"Skipped. {result.reason}"]
    cost = "" if result.cost_usd is None else f", for ${result.cost_usd:.2f}"
    outcome = "It is the champion." if result.promoted else "It is not the champion."
    approve = f"To approve it, run: pixkiln promote {shlex.quote(result.name)} pending"
    if result.pending:
        outcome = f"It waits for `pixkiln promote {shlex.quote(result.name)} pending`."
    folder = Path(params.output) if params.output else jobs_folder() / str(result.job_id)
    scores = _detection_summary(result) or (
        f"accuracy {result.accuracy:.2%}, macro-F1 {result.macro_f1:.2%}"
    )
    return [
        f"{result.model_uri}: {scores}, trained in {result.train_seconds:.1f} s{cost}.",
        *([f"It used {result.stored_labels:,} stored label(s)."] if result.stored_labels else []),
        *_untested_summary(result),
        *_recall_summary(result),
        *([result.refuted_promise] if result.refuted_promise else _decision_summary(result)),
        f"{result.reason} {approve}" if result.pending else f"{outcome} {result.reason}",
        f"Report: {folder / 'report.html'}",
    ]


@flags_from(EvaluateParameters)
def evaluate(*, json: Json = False, **values: Any) -> None:
    """Score a model on labelled images that it was not trained on.

    Example:
      pixkiln evaluate --dataset ./new-tiles --model tiles@challenger
    """
    params = validate_model(EvaluateParameters, values)

    from pixkiln.deployments.cli import flow_inputs  # Imports numpy and httpx.

    result = run_flow("evaluate", params, flow_inputs.check_evaluate)
    show(json, asdict(result), *_evaluation_summary(result))


def _evaluation_summary(result: "EvaluateResult") -> list[str]:
    headings = {"precision": "precision", "recall": "recall", "f1": "F1"}
    if result.multi_label:
        headings["average_precision"] = "average precision"
    table: list[list[object]] = [["class", "images", *headings.values()]]
    for name, scores in result.per_class.items():
        percentages = [f"{scores[metric]:.1%}" for metric in headings]
        table.append([name, scores["count"], *percentages])
    totals = (
        f"Accuracy {result.accuracy:.2%}, top-5 {result.top5_accuracy:.2%}, "
        f"macro-F1 {result.macro_f1:.2%} on {result.count:,} images."
    )
    if detection := _detection_summary(result):
        totals = f"On {result.count:,} images: {detection}."
    notes = [*_untested_summary(result), *_recall_summary(result), *_decision_summary(result)]
    return [*format_columns(table), totals, *notes]


def _detection_summary(result: "TrainResult | EvaluateResult") -> str:
    from pixkiln.tasks.evaluation.detection import describe_detection  # Imports numpy.

    return describe_detection(result.auroc, result.false_alarm_rate, result.miss_rate)


def _recall_summary(result: "TrainResult | EvaluateResult") -> list[str]:
    return [
        f'"{name}": recall {found["recall"] or 0:.1%} for a target of {100 * found["target"]:g}%'
        f"{', which is refuted' if found['is_refuted'] else ''}. It misses {found['missed']:,} of "
        f"{found['cases']:,} cases, with {found['false_alarms']:,} false alarm(s), which is "
        f"{found['false_alarm_rate'] or 0:.1%} of the other images."
        for name, found in result.target_recall.items()
        if found["cases"]
    ]


def _untested_summary(result: "TrainResult | EvaluateResult") -> list[str]:
    if not result.untested_classes:
        return []
    names = format_list(result.untested_classes)
    return [f"These scores leave out {len(result.untested_classes):,} untested class(es): {names}."]


def _decision_summary(result: "TrainResult | EvaluateResult") -> list[str]:
    if result.accepted_share is None:
        return []
    if result.accepted_accuracy is None:
        return ["No test image is sure enough to be marked accept. The report says why."]
    return [
        f"{result.accepted_share:.1%} of the test images are marked accept, and "
        f"{result.accepted_accuracy:.1%} of those are right."
    ]


@flags_from(PredictParameters)
def predict(*, json: Json = False, **values: Any) -> int:
    """Predict the labels of images. Without --output, it prints them and starts no server.

    Examples:
      pixkiln predict dog.jpg --model cifar10
      pixkiln predict s3://photos/new --model tiles --output labels.csv
      pixkiln predict ./inbox --model tiles --output labels/ --append
    """
    params = validate_model(PredictParameters, values)
    if not params.output:
        from pixkiln.deployments.cli.direct_prediction import print_predictions  # Imports numpy.

        return print_predictions(params, json)

    # These import numpy and httpx.
    from pixkiln.deployments.cli import flow_inputs
    from pixkiln.tasks.prediction.output import with_date

    params = params.model_copy(update={"output": with_date(params.output, date.today())})
    result = run_flow("predict", params, flow_inputs.check_predict)
    dropped = f", {result.dropped:,} dropped" if result.dropped else ""
    summary = (
        f"{result.output}: {result.scored:,} scored, {result.reused:,} reused, "
        f"{result.ignored:,} ignored, {result.failed:,} failed{dropped}."
    )
    to_label = [f"Images to label: {result.to_label}"] if result.to_label else []
    show(json, asdict(result), summary, *to_label)
    return 0


def run_flow(name: str, params: Params, check: Callable[[Params], object]) -> Any:
    """Run the flow of this name, and return its result.

    `check` runs first. A typing mistake then fails without waiting for a server, and leaves no
    failed run in Prefect.
    """
    # These import numpy and httpx.
    from pixkiln.deployments.cli.flow_inputs import flow_arguments
    from pixkiln.deployments.stack.connect import ensure_prefect_server

    def check_and_import_flow() -> None:
        check(params)
        getattr(flows, name)  # This imports Prefect, which takes as long as the server's start.

    with redirect_stdout(sys.stderr), ensure_prefect_server(while_starting=check_and_import_flow):
        flow = getattr(flows, name)
        state = flow(**flow_arguments(params), return_state=True)
        if state.is_cancelled():
            raise PixkilnError("The run was cancelled.")
        return state.result()


@flags_from(ReviewParameters)
def review(*, json: Json = False, **values: Any) -> None:
    """Find likely wrong labels, near-duplicates and outliers, before you pay for a GPU.

    Examples:
      pixkiln review ./tiles --output review
      pixkiln train ./tiles --extra-dataset review/suspects.csv
    """
    params = validate_model(ReviewParameters, values)

    from pixkiln.tasks.review.files import check_review  # Imports numpy and httpx.

    result = run_flow("review", params, check_review)
    duplicates = (
        f"{result.near_duplicates:,} are near-duplicates, in {result.duplicate_groups:,} group(s): "
        f"{result.groups_across_labels:,} across labels, {result.groups_across_splits:,} across "
        "splits."
    )
    show(
        json,
        asdict(result),
        f"Of {result.images:,} images, {result.suspects:,} have a suspect label, and "
        f"{result.outliers:,} are outliers.",
        duplicates if result.near_duplicates else "There are no near-duplicates.",
        f"Report: {Path(result.output) / 'review.html'}",
    )


@flags_from(CompareParameters, positional=2)
def compare(*, json: Json = False, **values: Any) -> None:
    """Score two models on the same images, which neither was trained on.

    Example:
      pixkiln compare tiles tiles/4 --dataset ./tiles --output comparison
    """
    params = validate_model(CompareParameters, values)

    # These import numpy and httpx.
    from pixkiln.deployments.cli import flow_inputs
    from pixkiln.tasks.reports.evaluation import class_table, describe_comparison

    result = run_flow("compare", params, flow_inputs.check_compare)
    show(
        json,
        asdict(result),
        f"Baseline: {result.baseline}. Candidate: {result.candidate}.",
        *format_columns(class_table(result)),
        f"The candidate fixes {result.fixed:,} of the baseline's mistakes, and makes "
        f"{result.broken:,} new one(s).",
        describe_comparison(result),
    )

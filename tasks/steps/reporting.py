"""The last step of a train run: its result, its report and its output folder."""

import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from prefect.runtime import flow_run

from pixkiln.model_zoo.atomic import write_json
from pixkiln.model_zoo.card import read_card
from pixkiln.tasks.data import manifest
from pixkiln.tasks.data.prepared import Dataset
from pixkiln.tasks.evaluation.evaluation import current_scores, predictions_behind
from pixkiln.tasks.evaluation.gate import Comparison, Verdict
from pixkiln.tasks.evaluation.scores import RecallScores, Scores
from pixkiln.tasks.jobs.jobs import Job
from pixkiln.tasks.jobs.usage import job_usage
from pixkiln.tasks.orchestration.runs import publish_page
from pixkiln.tasks.orchestration.steps import step
from pixkiln.tasks.planning.request import Request
from pixkiln.tasks.planning.selection import selection_in
from pixkiln.tasks.planning.time_limit import Speeds, seconds_per_image
from pixkiln.tasks.registry.version import ModelVersion
from pixkiln.tasks.reports.confidence import describe_refutation
from pixkiln.tasks.reports.pages import as_html, escape_markdown
from pixkiln.tasks.reports.training import report_title, training_page
from pixkiln.tasks.steps.training import TrainedModel
from pixkiln.tasks.storage import store
from pixkiln.tasks.storage.base import local_path
from pixkiln.tasks.storage.outputs import writing_output

_RESULT_FORMAT_VERSION = 1
_REPORT_FILE = "report.html"


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    """What a train run did. A skipped run has only its name, reason and flow run."""

    name: str
    version: int | None = None
    model_uri: str | None = None
    promoted: bool = False
    reason: str
    skipped: bool = False
    accuracy: float | None = None
    top5_accuracy: float | None = None
    macro_f1: float | None = None
    calibration_error: float | None = None
    accepted_share: float | None = None
    accepted_accuracy: float | None = None
    unknown_share: float | None = None
    mean_average_precision: float | None = None
    comparison: Comparison | None = None
    train_seconds: float | None = None
    gpu_hours: float | None = None
    gpu_utilisation: float | None = None
    data_wait_share: float | None = None
    cost_usd: float | None = None
    resumed_from_step: int = 0
    weights_sha256: str | None = None
    job_id: str | None = None
    mlflow_run_id: str | None = None
    flow_run_id: str | None = None
    dry_run: str | None = None
    near_duplicates: int = 0
    accuracy_without_near_duplicates: float | None = None
    untested_classes: tuple[str, ...] = ()
    refuted_promise: str | None = None
    """If the test split refuted the target accuracy: why nothing is accepted, and the remedy."""
    pending: bool = False
    """Whether the version has passed the gate, and waits for approval."""
    target_recall: dict[str, RecallScores] = field(default_factory=dict)
    stored_labels: int = 0
    """How many of the images in the splits have their label from the model's label store."""
    auroc: float | None = None
    """Only a defect detector has this and the next two: see `Scores`."""
    false_alarm_rate: float | None = None
    miss_rate: float | None = None


@step
def report_training(
    request: Request,
    job: Job,
    data: Dataset,
    trained: TrainedModel,
    scores: Scores,
    version: ModelVersion,
    verdict: Verdict,
) -> TrainResult:
    """Publish the report in Prefect and MLflow, and fill the output folder if there is one."""
    settings = request.settings
    scores = current_scores(scores, trained.folder, data, settings.limits)
    result = _train_result(job, trained, scores, version, verdict)
    result = replace(result, stored_labels=data.stored_labels.used)
    predictions = predictions_behind(scores, trained.folder, data, settings.limits)
    title = report_title(version, verdict)
    speeds = _speeds_if_compact(request, version.name, trained.folder, verdict)
    page = training_page(
        job, trained.folder, data, scores, predictions, version, verdict, settings.limits, speeds
    )
    publish_page("report", *page, description=escape_markdown(title))

    report = str(job.folder / _REPORT_FILE)
    store.write(report, as_html(title, page).encode())
    if request.params.output:
        output = local_path(request.params.output)
        _write_output(output, trained.folder, data, result, scores, Path(report))
    request.runs.log_file(version.run_id, report)
    return result


def _speeds_if_compact(request: Request, name: str, model: Path, verdict: Verdict) -> Speeds | None:
    """`compact` trades accuracy for speed, so its report shows both beside the champion's."""
    card = read_card(model)
    if card.provenance["recipe"]["name"] != "compact":
        return None
    champion_speed = None
    if verdict.comparison:
        champion = request.registry.find(name, verdict.comparison.champion_version)
        if champion:
            champion_speed = 1 / seconds_per_image(request.registry.card(champion))
    return Speeds(candidate=1 / seconds_per_image(card), champion=champion_speed)


def _train_result(
    job: Job, trained: TrainedModel, scores: Scores, version: ModelVersion, verdict: Verdict
) -> TrainResult:
    usage = job_usage(job)
    selection = selection_in(read_card(trained.folder))
    trials = selection.trials_beside(job.id) if selection else []
    costs = [each for each in (usage.cost_usd, *(t.cost_usd for t in trials)) if each is not None]
    return TrainResult(
        name=version.name,
        version=version.number,
        model_uri=version.uri,
        promoted=verdict.promoted,
        pending=verdict.pending,
        reason=f"It waits for approval. {verdict.reason}" if verdict.pending else verdict.reason,
        accuracy=scores.accuracy,
        top5_accuracy=scores.top5_accuracy,
        macro_f1=scores.macro_f1,
        calibration_error=scores.calibration_error,
        accepted_share=scores.accepted_share,
        accepted_accuracy=scores.accepted_accuracy,
        unknown_share=scores.unknown_share,
        mean_average_precision=scores.mean_average_precision,
        near_duplicates=scores.near_duplicates,
        accuracy_without_near_duplicates=scores.accuracy_without_near_duplicates,
        untested_classes=scores.untested_classes,
        refuted_promise=describe_refutation(read_card(trained.folder)),
        target_recall=scores.target_recall,
        auroc=scores.auroc,
        false_alarm_rate=scores.false_alarm_rate,
        miss_rate=scores.miss_rate,
        comparison=verdict.comparison,
        train_seconds=trained.train_seconds + sum(each.seconds for each in trials),
        gpu_hours=usage.gpu_hours + sum(each.gpu_hours for each in trials),
        gpu_utilisation=usage.gpu_utilisation,
        data_wait_share=usage.data_wait_share,
        cost_usd=sum(costs) if costs else None,
        resumed_from_step=trained.resumed_from_step,
        weights_sha256=trained.weights_sha256,
        job_id=job.id,
        mlflow_run_id=trained.mlflow_run_id,
        flow_run_id=flow_run.id,
    )


def _write_output(
    output: Path, model: Path, data: Dataset, result: TrainResult, scores: Scores, report: Path
) -> None:
    entries = manifest.read_manifest(data.folder / manifest.MANIFEST_FILE)
    record = {"format_version": _RESULT_FORMAT_VERSION, **asdict(result)}
    writers: dict[str, Callable[[Path], object]] = {
        "model": lambda path: shutil.copytree(model, path),
        "manifest.csv": lambda path: manifest.export_csv(path, entries),
        "result.json": lambda path: write_json(path, record | {"per_class": scores.per_class}),
        _REPORT_FILE: lambda path: shutil.copyfile(report, path),
    }
    for name, write in writers.items():
        with writing_output(output / name) as draft:
            write(draft.path)

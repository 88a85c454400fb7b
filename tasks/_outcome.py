"""The last step of a train run: its record, its page and its output folder."""

import shutil
from dataclasses import asdict, dataclass

from prefect.runtime import flow_run

from pixkiln.model_zoo._atomic import atomic_folder, write_json
from pixkiln.tasks._datasets import manifest
from pixkiln.tasks._datasets.prepared import Dataset
from pixkiln.tasks._launch.jobs import Job
from pixkiln.tasks._launch.usage import usage_of
from pixkiln.tasks._models.scoring import Scores
from pixkiln.tasks._reports.naming import tag_run
from pixkiln.tasks._reports.pages import as_html, as_text, publish_page
from pixkiln.tasks._reports.training import title_of, training_page
from pixkiln.tasks._request import Request
from pixkiln.tasks._steps import step
from pixkiln.tasks._storage import places
from pixkiln.tasks._storage.files import local_path
from pixkiln.tasks._tracking.gate import Comparison, Verdict
from pixkiln.tasks._tracking.version import Version
from pixkiln.tasks._training import Trained

_RESULT_FORMAT_VERSION, _REPORT_FILE = 1, "report.html"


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


@step
def report_training(
    request: Request,
    job: Job,
    data: Dataset,
    trained: Trained,
    scores: Scores,
    version: Version,
    verdict: Verdict,
) -> TrainResult:
    """Publish the report in Prefect and MLflow, and fill the output folder if there is one."""
    from pixkiln.tasks._tracking.runs import log_file

    usage, settings = usage_of(job), request.settings
    result = TrainResult(
        name=version.name,
        version=version.number,
        model_uri=version.uri,
        promoted=verdict.promoted,
        reason=verdict.reason,
        accuracy=scores.accuracy,
        top5_accuracy=scores.top5_accuracy,
        macro_f1=scores.macro_f1,
        comparison=verdict.comparison,
        train_seconds=trained.train_seconds,
        gpu_hours=usage.gpu_hours,
        gpu_utilisation=usage.gpu_utilisation,
        data_wait_share=usage.data_wait_share,
        cost_usd=usage.cost_usd,
        resumed_from_step=trained.resumed_from_step,
        weights_sha256=trained.weights_sha256,
        job_id=job.id,
        mlflow_run_id=trained.mlflow_run_id,
        flow_run_id=flow_run.id,
    )
    title = title_of(version, verdict)
    page = training_page(job, trained.folder, data, scores, version, verdict, settings.limits)
    publish_page("report", *page, description=as_text(title))
    tag_run(promoted=verdict.promoted, accuracy=scores.accuracy)
    places.write(report := str(job.folder / _REPORT_FILE), as_html(title, page).encode())
    if request.given.output:
        output = local_path(request.given.output)
        with atomic_folder(output / "model") as draft:
            shutil.copytree(trained.folder, draft, dirs_exist_ok=True)
        entries = manifest.read_manifest(data.folder / manifest.MANIFEST_FILE)
        manifest.export_csv(output / "manifest.csv", entries)
        stored = {"format_version": _RESULT_FORMAT_VERSION, **asdict(result)}
        write_json(output / "result.json", stored | {"per_class": scores.per_class})
        places.copy(report, str(output / _REPORT_FILE))
    log_file(trained.mlflow_run_id, report, settings.jobs.outage_seconds)
    return result

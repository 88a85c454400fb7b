"""The step that makes a trained model a registered version."""

from dataclasses import asdict

from pixkiln.model_zoo.atomic import write_json
from pixkiln.model_zoo.card import FORMAT_VERSION, SCORES_FILE, ModelCard, read_card
from pixkiln.tasks.config.command_line import train_command
from pixkiln.tasks.data.manifest import MANIFEST_FILE
from pixkiln.tasks.data.prepared import Dataset
from pixkiln.tasks.evaluation.accept_bound import promise_check
from pixkiln.tasks.evaluation.evaluation import current_scores
from pixkiln.tasks.evaluation.scores import Scores
from pixkiln.tasks.orchestration.steps import log, step
from pixkiln.tasks.planning.history import version_tags
from pixkiln.tasks.planning.request import Request
from pixkiln.tasks.registry.version import (
    ACCURACY_TAG,
    COMMAND_TAG,
    RECIPE_TAG,
    TARGET_TAG,
    ModelVersion,
)
from pixkiln.tasks.steps.data import settled_name
from pixkiln.tasks.steps.training import TrainedModel

REFUTED_TAG = "pixkiln.promise_refuted"
"""Whether the test split refuted the target accuracy. Absent if there was no threshold to check."""


@step
def register_model(
    request: Request, data: Dataset, trained: TrainedModel, scores: Scores
) -> ModelVersion:
    """Add the model to the registry with its scores and manifest. A retry adds nothing."""
    with settled_name(request) as settled:
        return _register(settled, data, trained, scores)


def _register(
    request: Request, data: Dataset, trained: TrainedModel, scores: Scores
) -> ModelVersion:
    from pixkiln.tasks.registry import registry, runs  # Imports mlflow.

    timeout_seconds = request.settings.jobs.outage_seconds
    card = read_card(trained.folder)
    scores = current_scores(scores, trained.folder, data, request.settings.limits)
    promise_tags = _promise_tags(card)
    run_id = _run_to_register(request, trained, promise_tags)

    metrics = {
        f"test_{key}": value
        for key, value in asdict(scores).items()
        if isinstance(value, int | float)
    }
    metrics["train_seconds"] = trained.train_seconds
    runs.log_results(run_id, metrics, trained.steps, timeout_seconds)

    scores_file = trained.folder / SCORES_FILE
    write_json(scores_file, {"format_version": FORMAT_VERSION, **asdict(scores)})
    provenance = card.provenance
    version = registry.register(
        request.name,
        run_id,
        model_folder=trained.folder,
        files=[data.folder / MANIFEST_FILE, scores_file],
        tags={
            **version_tags(request, data),
            RECIPE_TAG: provenance["recipe"]["name"],
            COMMAND_TAG: train_command(request.params),
            "pixkiln.code_version": provenance["code_version"],
            "pixkiln.flow_run_url": provenance["flow_run_url"],
            ACCURACY_TAG: str(scores.accuracy),
            **promise_tags,
        },
        timeout_seconds=timeout_seconds,
    )
    if run_id != trained.mlflow_run_id:
        runs.close_run(run_id, "FINISHED", timeout_seconds)
    log.info(f"Registered {version.uri}.")
    return version


def _promise_tags(card: ModelCard) -> dict[str, str]:
    tags = {TARGET_TAG: str(card.calibration.target_accuracy)} if card.calibration else {}
    if check := promise_check(card):
        tags[REFUTED_TAG] = "true" if check.is_refuted else "false"
    return tags


def _run_to_register(request: Request, trained: TrainedModel, tags: dict[str, str]) -> str:
    """The job's MLflow run, unless that has a version with another promise.

    A registered version never changes, so the same weights with new thresholds get a new run.
    """
    from pixkiln.tasks.registry import registry, runs  # Imports mlflow.

    timeout_seconds = request.settings.jobs.outage_seconds
    existing = registry.find_by_run(request.name, trained.mlflow_run_id, timeout_seconds)
    target = tags.get(TARGET_TAG)
    if existing is None or (
        existing.tags.get(TARGET_TAG) == target
        and (REFUTED_TAG in existing.tags or tags.get(REFUTED_TAG) != "true")
    ):
        return trained.mlflow_run_id
    return runs.open_run(
        model=request.name,
        job_key=f"{trained.mlflow_run_id}-{target}",
        title=f"version {existing.number} with target accuracy {target}",
        parameters={"target_accuracy": target},
        tags={"mlflow.parentRunId": trained.mlflow_run_id},
        artifact_root=request.settings.artifact_root,
        timeout_seconds=timeout_seconds,
    )

"""The step that makes a trained model a registered version."""

from dataclasses import asdict

from pixkiln.model_zoo._atomic import write_json
from pixkiln.model_zoo._card import FORMAT_VERSION, SCORES_FILE, read_card
from pixkiln.tasks._config.command_line import train_command
from pixkiln.tasks._datasets.manifest import MANIFEST_FILE
from pixkiln.tasks._datasets.prepared import Dataset
from pixkiln.tasks._inference.scores import Scores
from pixkiln.tasks._prefect.steps import log, step
from pixkiln.tasks._preflight.request import Request
from pixkiln.tasks._tracking.version import (
    ACCURACY_TAG,
    COMMAND_TAG,
    DATASET_TAG,
    RECIPE_TAG,
    SETTINGS_TAG,
    TARGET_TAG,
    ModelVersion,
)
from pixkiln.tasks._training import TrainedModel


@step
def register_model(
    request: Request, data: Dataset, trained: TrainedModel, scores: Scores
) -> ModelVersion:
    """Add the model to the registry with its scores and manifest. A retry adds nothing."""
    from pixkiln.tasks._tracking import registry, runs  # Imports mlflow.

    timeout_seconds = request.settings.jobs.outage_seconds
    card = read_card(trained.folder)
    target_tag = {TARGET_TAG: str(card.calibration.target_accuracy)} if card.calibration else {}
    run_id = _run_to_register(request, trained, target_tag.get(TARGET_TAG))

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
            DATASET_TAG: data.digest,
            SETTINGS_TAG: request.settings_digest,
            RECIPE_TAG: provenance["recipe"]["name"],
            COMMAND_TAG: train_command(request.params),
            "pixkiln.code_version": provenance["code_version"],
            "pixkiln.flow_run_url": provenance["flow_run_url"],
            ACCURACY_TAG: str(scores.accuracy),
            **target_tag,
        },
        timeout_seconds=timeout_seconds,
    )
    if run_id != trained.mlflow_run_id:
        runs.close_run(run_id, "FINISHED", timeout_seconds)
    log.info(f"Registered {version.uri}.")
    return version


def _run_to_register(request: Request, trained: TrainedModel, target: str | None) -> str:
    """The job's MLflow run, unless that has a version for another target accuracy.

    A registered version never changes, so the same weights with new thresholds get a new run.
    """
    from pixkiln.tasks._tracking import registry, runs  # Imports mlflow.

    timeout_seconds = request.settings.jobs.outage_seconds
    existing = registry.find_by_run(request.name, trained.mlflow_run_id, timeout_seconds)
    if existing is None or existing.tags.get(TARGET_TAG) == target:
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

"""The step that makes a trained model a registered version."""

from dataclasses import asdict

from pixkiln.model_zoo._atomic import write_json
from pixkiln.model_zoo._card import FORMAT_VERSION, SCORES_FILE, read_card
from pixkiln.tasks._datasets.manifest import MANIFEST_FILE
from pixkiln.tasks._datasets.prepared import Dataset
from pixkiln.tasks._inference.evaluation import Scores
from pixkiln.tasks._prefect.steps import log, step
from pixkiln.tasks._preflight.request import Request
from pixkiln.tasks._tracking.version import DATASET_TAG, SETTINGS_TAG, ModelVersion
from pixkiln.tasks._training import TrainedModel


@step
def register_model(
    request: Request, data: Dataset, trained: TrainedModel, scores: Scores
) -> ModelVersion:
    """Add the model to the registry with its scores and manifest. A retry adds nothing."""
    from pixkiln.tasks._tracking import registry, runs  # Imports mlflow.

    timeout_seconds = request.settings.jobs.outage_seconds
    metrics = {f"test_{key}": value for key, value in asdict(scores).items() if key != "per_class"}
    metrics["train_seconds"] = trained.train_seconds
    runs.log_results(trained.mlflow_run_id, metrics, trained.steps, timeout_seconds)

    scores_file = trained.folder / SCORES_FILE
    write_json(scores_file, {"format_version": FORMAT_VERSION, **asdict(scores)})
    provenance = read_card(trained.folder).provenance
    version = registry.register(
        request.name,
        trained.mlflow_run_id,
        model_folder=trained.folder,
        files=[data.folder / MANIFEST_FILE, scores_file],
        tags={
            DATASET_TAG: data.digest,
            SETTINGS_TAG: request.settings_digest,
            "pixkiln.recipe": provenance["recipe"]["name"],
            "pixkiln.code_version": provenance["code_version"],
            "pixkiln.flow_run_url": provenance["flow_run_url"],
            "pixkiln.test_accuracy": str(scores.accuracy),
        },
        timeout_seconds=timeout_seconds,
    )
    log.info(f"Registered {version.uri}.")
    return version

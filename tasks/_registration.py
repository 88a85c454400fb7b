"""The step that makes a trained model a registered version."""

from dataclasses import asdict

from pixkiln.model_zoo._atomic import write_json
from pixkiln.model_zoo._card import FORMAT_VERSION, SCORES_FILE, read_card
from pixkiln.tasks._checking import DATASET_TAG, SETTINGS_TAG
from pixkiln.tasks._datasets.manifest import MANIFEST_FILE
from pixkiln.tasks._datasets.prepared import Dataset
from pixkiln.tasks._models.scoring import Scores
from pixkiln.tasks._request import Request
from pixkiln.tasks._steps import log, step
from pixkiln.tasks._tracking.version import Version
from pixkiln.tasks._training import Trained


@step
def register_model(request: Request, data: Dataset, trained: Trained, scores: Scores) -> Version:
    """Add the model to the registry with its scores and manifest. A retry adds nothing."""
    from pixkiln.tasks._tracking import registry, runs

    patience, provenance = (
        request.settings.jobs.outage_seconds,
        read_card(trained.folder).provenance,
    )
    figures = {f"test_{k}": v for k, v in asdict(scores).items() if k != "per_class"}
    figures["train_seconds"] = trained.train_seconds
    runs.log_results(trained.mlflow_run_id, figures, trained.steps, patience)
    scores_file = trained.folder / SCORES_FILE
    write_json(scores_file, {"format_version": FORMAT_VERSION, **asdict(scores)})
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
        patience=patience,
    )
    log.info(f"Registered {version.uri}.")
    return version

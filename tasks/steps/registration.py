"""The step that makes a trained model a registered version."""

import json
import tempfile
from pathlib import Path

from pixkiln.model_zoo.atomic import write_json
from pixkiln.model_zoo.card import SCORES_FILE, SCORES_VERSION, ModelCard, read_card
from pixkiln.model_zoo.job import START_FOLDER
from pixkiln.tasks.config.command_line import train_command
from pixkiln.tasks.data.manifest import MANIFEST_FILE
from pixkiln.tasks.data.prepared import Dataset
from pixkiln.tasks.evaluation.accept_bound import promise_check
from pixkiln.tasks.evaluation.evaluation import current_scores
from pixkiln.tasks.evaluation.scores import Scores
from pixkiln.tasks.jobs.replay import job_facts
from pixkiln.tasks.orchestration.steps import log, step
from pixkiln.tasks.planning.history import version_tags
from pixkiln.tasks.planning.request import Request
from pixkiln.tasks.registry.training_record import RECORD_FILE, TrainingRecord, origin_of
from pixkiln.tasks.registry.version import (
    ACCURACY_TAG,
    CODE_VERSION_TAG,
    COMMAND_TAG,
    FLOW_RUN_TAG,
    PARENT_RUN_TAG,
    RECALL_TAG,
    RECIPE_TAG,
    RECORD_TAG,
    REFUTED_TAG,
    TARGET_TAG,
    ModelVersion,
)
from pixkiln.tasks.runtime.home import fingerprint
from pixkiln.tasks.steps.data import settled_name
from pixkiln.tasks.steps.training import TrainedModel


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
    card = read_card(trained.folder)
    scores = current_scores(scores, trained.folder, data, request.settings.limits)
    promise_tags = _promise_tags(card)
    run_id = _run_to_register(request, trained, promise_tags)

    metrics = {
        f"test_{key}": value
        for key, value in scores.as_dict().items()
        if isinstance(value, int | float)
    }
    metrics["train_seconds"] = trained.train_seconds
    request.runs.log_results(run_id, metrics, trained.steps)

    scores_file = trained.folder / SCORES_FILE
    write_json(scores_file, {"format_version": SCORES_VERSION, **scores.as_dict()})
    provenance, accuracy = card.provenance, scores.headline_accuracy
    with tempfile.TemporaryDirectory() as scratch:
        start = _start_to_keep(request, trained, card)
        record = TrainingRecord(
            origin=origin_of(request.params, data),
            job=job_facts(trained.folder.parent, request.params.target),
            has_start=bool(start),
        )
        version = request.registry.register(
            request.name,
            run_id,
            model=trained.folder,
            files=[data.folder / MANIFEST_FILE, scores_file, record.write(Path(scratch)), *start],
            tags={
                **version_tags(request, data),
                RECIPE_TAG: provenance["recipe"]["name"],
                COMMAND_TAG: train_command(request.params),
                CODE_VERSION_TAG: provenance["code_version"],
                FLOW_RUN_TAG: provenance["flow_run_url"],
                RECORD_TAG: RECORD_FILE,
                **({} if accuracy is None else {ACCURACY_TAG: str(accuracy)}),
                **promise_tags,
            },
        )
    if run_id != trained.mlflow_run_id:
        request.runs.close(run_id, "FINISHED")
    log.info(f"Registered {version.uri}.")
    return version


def _start_to_keep(request: Request, trained: TrainedModel, card: ModelCard) -> list[Path]:
    """The user's own starting weights. Pretrained and registered ones can be fetched again."""
    start = trained.folder.parent / START_FOLDER
    if not (request.params.weights and start.is_dir()):
        return []
    is_registered = request.registry.find_by_weights(card.provenance["start_weights_sha256"])
    return [] if is_registered else [start]


def _promise_tags(card: ModelCard) -> dict[str, str]:
    tags = {TARGET_TAG: str(card.calibration.target_accuracy)} if card.calibration else {}
    if card.target_recall:
        tags[RECALL_TAG] = json.dumps(card.target_recall, ensure_ascii=False)
    if check := promise_check(card):
        tags[REFUTED_TAG] = "true" if check.is_refuted else "false"
    return tags


def _run_to_register(request: Request, trained: TrainedModel, tags: dict[str, str]) -> str:
    """The job's MLflow run, unless that has a version with another promise.

    A registered version never changes, so the same weights with new thresholds get a new run.
    """
    existing = request.registry.find_by_run(request.name, trained.mlflow_run_id)
    target, recall = tags.get(TARGET_TAG), tags.get(RECALL_TAG)
    if existing is None or (
        (existing.tags.get(TARGET_TAG), existing.tags.get(RECALL_TAG)) == (target, recall)
        and (REFUTED_TAG in existing.tags or tags.get(REFUTED_TAG) != "true")
    ):
        return trained.mlflow_run_id
    return request.runs.open(
        model=request.name,
        job_key=f"{trained.mlflow_run_id}-{target}" + (f"-{fingerprint(recall)}" if recall else ""),
        title=f"version {existing.number} with target accuracy {target}"
        + (f" and target recall {recall}" if recall else ""),
        parameters={"target_accuracy": target} | ({"target_recall": recall} if recall else {}),
        tags={PARENT_RUN_TAG: trained.mlflow_run_id},
        artifact_root=request.settings.artifact_root,
    )

"""The steps that find a model and score it."""

from pathlib import Path

from pixkiln.model_zoo._card import read_card
from pixkiln.tasks._config.settings import load_settings
from pixkiln.tasks._datasets.manifest import SPLITS
from pixkiln.tasks._datasets.prepared import Dataset
from pixkiln.tasks._inference.evaluation import TEST_SPLIT, evaluate_model, predictions_in
from pixkiln.tasks._inference.scores import Scores
from pixkiln.tasks._models import references
from pixkiln.tasks._models.references import ResolvedModel
from pixkiln.tasks._prefect.artifacts import publish_page
from pixkiln.tasks._prefect.steps import log, step
from pixkiln.tasks._reports.evaluation import evaluation_page


@step
def resolve_model(model: str | None, weights: str | None = None) -> ResolvedModel:
    """Pin one version, by name, alias, number, URI or folder; or the tutorial's bare weights."""
    resolved = references.resolve(model, weights)
    log.info(f"Using {resolved.title}.")
    return resolved


@step
def score_model(model: Path, data: Dataset, *, whole: bool = False) -> Scores:
    """Score a model folder on the test split, or on the `whole` dataset, without augmentation.

    Images that the model was trained on are left out.
    """
    splits = SPLITS if whole else TEST_SPLIT
    scores = evaluate_model(model, data, splits, load_settings().limits)
    log.info(
        f"Test accuracy {scores.accuracy:.2%}, top-5 {scores.top5_accuracy:.2%}, "
        f"macro-F1 {scores.macro_f1:.2%} on {scores.count:,} images."
    )
    if scores.left_out:
        log.warning(f"Left out {scores.left_out:,} image(s) that the model was trained on.")
    return scores


@step
def report_scores(model: ResolvedModel, data: Dataset, scores: Scores) -> None:
    """Publish a model's scores on the run's page."""
    title = f"{model.title} on {data.title}"
    images = list(predictions_in(scores).values())
    page = evaluation_page(title, scores, read_card(model.folder), data.counts["skipped"], images)
    publish_page("scores", *page)

"""The steps that find a model and score it."""

from pathlib import Path

from pixkiln.tasks._datasets.manifest import SPLITS
from pixkiln.tasks._datasets.prepared import Dataset
from pixkiln.tasks._models import references, scoring
from pixkiln.tasks._models.references import ResolvedModel
from pixkiln.tasks._models.scoring import Scores
from pixkiln.tasks._reports.pages import as_text, publish_page
from pixkiln.tasks._reports.scores import class_section, headline
from pixkiln.tasks._settings import load_settings
from pixkiln.tasks._steps import log, step


@step
def resolve_model(model: str | None, weights: str | None = None) -> ResolvedModel:
    """Pin one version, by name, alias, number, URI or folder; or the tutorial's bare weights."""
    found = references.resolve(model, weights)
    log.info(f"Using {found.title}.")
    return found


@step
def score_model(model: Path, data: Dataset, *, whole: bool = False) -> Scores:
    """Score a model folder on the test split, or on the `whole` data, without augmentation.

    Images that the model was trained on are left out.
    """
    splits = SPLITS if whole else ("test",)
    answers = scoring.answer(model, data, splits, load_settings().limits)
    listed = sum(data.counts[split] for split in splits)
    scores = scoring.score(list(answers.values()), data.classes, listed)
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
    title = as_text(f"{model.title} on {data.title}")
    publish_page("scores", f"# {title}", headline(scores), *class_section(scores))

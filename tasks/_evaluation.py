"""The steps that find a model and score it."""

from collections.abc import Callable
from pathlib import Path

from pixkiln.model_zoo._card import read_card
from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._config.settings import load_settings
from pixkiln.tasks._datasets.manifest import SPLITS
from pixkiln.tasks._datasets.prepared import Dataset
from pixkiln.tasks._inference.evaluation import (
    TEST_SPLIT,
    Predictions,
    evaluate_model,
    predictions_in,
)
from pixkiln.tasks._inference.scored_rows import write_scored_rows
from pixkiln.tasks._inference.scores import Scores
from pixkiln.tasks._models import references
from pixkiln.tasks._models.output_kinds import EVALUATE_OUTPUTS
from pixkiln.tasks._models.references import ResolvedModel
from pixkiln.tasks._prefect.artifacts import publish_page
from pixkiln.tasks._prefect.steps import log, step
from pixkiln.tasks._reports.evaluation import evaluation_page
from pixkiln.tasks._reports.pages import as_html
from pixkiln.tasks._reports.scores import describe_left_out, describe_untested, macro_scope
from pixkiln.tasks._storage.outputs import writing_output
from pixkiln.tasks._storage.paths import local_path


@step
def resolve_model(model: str | None, weights: str | None = None) -> ResolvedModel:
    """Pin one version, by name, alias, number, URI or folder; or the tutorial's bare weights."""
    resolved = references.resolve(model, weights)
    log.info(f"Using {resolved.title}.")
    return resolved


@step
def score_model(model: Path, data: Dataset, *, whole: bool = False) -> Scores:
    """Score a model folder on the test split, or on the `whole` dataset, without augmentation.

    Images that the model was trained on are left out, and so are their near-duplicates.
    """
    splits = SPLITS if whole else TEST_SPLIT
    scores = evaluate_model(model, data, splits, load_settings().limits)
    log.info(
        f"Test accuracy {scores.accuracy:.2%}, top-5 {scores.top5_accuracy:.2%}, "
        f"macro-F1 {scores.macro_f1:.2%}{macro_scope(scores)} on {scores.count:,} images."
    )
    for sentence in describe_left_out(scores).values():
        log.info(sentence)
    if scores.untested_classes:
        log.warning(describe_untested(scores))
    return scores


@step
def report_scores(
    model: ResolvedModel, data: Dataset, scores: Scores, *, output: str | None = None
) -> None:
    """Publish a model's scores on the run's page, and fill the output folder if there is one."""
    title = f"{model.title} on {data.title}"
    predictions = predictions_in(scores)
    if output and not predictions:
        raise InputError("To write an output, give the scores as score_model returned them.")
    images = list(predictions.values())
    page = evaluation_page(title, scores, read_card(model.folder), data.counts["skipped"], images)
    publish_page("scores", *page)
    if output:
        _write_output(local_path(output), as_html(title, page), data, predictions)


def _write_output(folder: Path, report: str, data: Dataset, predictions: Predictions) -> None:
    writers: dict[str, Callable[[Path], object]] = {
        "predictions.csv": lambda path: write_scored_rows(path, data, predictions),
        "report.html": lambda path: path.write_text(report, encoding="utf-8"),
    }
    for name, write in writers.items():
        with writing_output(folder / name, EVALUATE_OUTPUTS[name]) as draft:
            write(draft.path)
    log.info(f"The report and each image's prediction are in {folder}.")

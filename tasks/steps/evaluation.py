"""The steps that find a model, score it, and compare it with another."""

from collections.abc import Callable
from pathlib import Path

from pixkiln.model_zoo.card import read_card
from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.config.analysis_parameters import CompareParameters
from pixkiln.tasks.config.settings import load_settings
from pixkiln.tasks.data.manifest import SPLITS
from pixkiln.tasks.data.prepared import Dataset
from pixkiln.tasks.evaluation.comparison import CompareResult, compare, write_comparison
from pixkiln.tasks.evaluation.detection import describe_detection
from pixkiln.tasks.evaluation.evaluation import (
    TEST_SPLIT,
    Predictions,
    evaluate_model,
    predictions_in,
    write_scored_rows,
)
from pixkiln.tasks.evaluation.scores import Scores
from pixkiln.tasks.orchestration.runs import publish_page
from pixkiln.tasks.orchestration.steps import log, step
from pixkiln.tasks.registry import references
from pixkiln.tasks.registry.references import ResolvedModel
from pixkiln.tasks.reports.evaluation import (
    comparison_caveats,
    comparison_page,
    comparison_title,
    describe_comparison,
    evaluation_page,
)
from pixkiln.tasks.reports.pages import as_html, escape_markdown
from pixkiln.tasks.reports.scores import describe_left_out, describe_untested, macro_scope
from pixkiln.tasks.storage.base import local_path
from pixkiln.tasks.storage.outputs import writing_output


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
    if detection := describe_detection(scores.auroc, scores.false_alarm_rate, scores.miss_rate):
        log.info(f"On {scores.count:,} test images: {detection}.")
    else:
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
        with writing_output(folder / name) as draft:
            write(draft.path)
    log.info(f"The report and each image's prediction are in {folder}.")


@step
def compare_models(
    baseline: ResolvedModel, candidate: ResolvedModel, data: Dataset, params: CompareParameters
) -> CompareResult:
    """Score both on the images that neither has seen, and publish how they differ."""
    result, differences = compare(baseline, candidate, data, params.metric, load_settings().limits)
    for caveat in comparison_caveats(result):
        log.info(caveat)
    page = comparison_page(result, differences, data)
    publish_page("comparison", *page, description=escape_markdown(describe_comparison(result)))
    if params.output:
        folder = local_path(params.output)
        write_comparison(folder, differences, as_html(comparison_title(result), page))
        log.info(f"The report and the images on which the models differ are in {folder}.")
    return result

"""Scoring a run's pending chunks on its target: this machine, or a Ray cluster."""

from collections.abc import Iterable

from pixkiln.tasks.config.parameters import PredictParameters
from pixkiln.tasks.config.settings import load_settings
from pixkiln.tasks.config.targets.ray import RayTarget
from pixkiln.tasks.evaluation.scorer import scoring_on
from pixkiln.tasks.prediction.pending import PendingChunk, score_chunks
from pixkiln.tasks.prediction.planning import PredictionPlan
from pixkiln.tasks.prediction.predictor import FilePredictor
from pixkiln.tasks.prediction.ray_cluster import check_ray_installed, score_on_ray
from pixkiln.tasks.prediction.rows import Row
from pixkiln.tasks.runtime.progress import progress


def check_target(params: PredictParameters) -> None:
    """Refuse a target that this machine cannot use, also if there is nothing to score today."""
    if isinstance(load_settings().prediction_target(params.target, params.shards), RayTarget):
        check_ray_installed()


def score_pending(plan: PredictionPlan, chunks_here: Iterable[list[PendingChunk]]) -> None:
    """A local target scores `chunks_here`, and a Ray target every pending chunk."""
    target = load_settings().prediction_target(plan.params.target)
    if isinstance(target, RayTarget):
        score_on_ray(plan, target)
        return
    run = plan.output.require_attempt(plan.attempt).run
    predictor = FilePredictor(plan.model, plan.params.top_k, plan.limits, run)
    scored = 0
    with scoring_on(target), progress("Scored here", plan.waiting, "files") as report:

        def on_part(rows: list[Row]) -> None:
            nonlocal scored
            scored += len(rows)
            report(scored)

        for chunks in chunks_here:
            score_chunks(plan.output, chunks, predictor, on_part)

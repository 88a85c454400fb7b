"""Publishing in spite of a damaged sidecar, by scoring again the files whose rows it has lost."""

import logging
from dataclasses import replace

from pixkiln.tasks._inference.output import DamagedSidecarError, Output
from pixkiln.tasks._inference.parts import list_parts, read_part
from pixkiln.tasks._inference.pending import pending_by_shard, score_chunks
from pixkiln.tasks._inference.planning import PredictionPlan, plan_prediction
from pixkiln.tasks._inference.predictor import FilePredictor
from pixkiln.tasks._inference.publishing import PredictionReport, publish
from pixkiln.tasks._inference.rows import Row
from pixkiln.tasks._storage import store
from pixkiln.tasks._system.progress import progress

log = logging.getLogger(__name__)


def publish_with_repair(plan: PredictionPlan) -> PredictionReport:
    """Damage shows only now, since planning opens no unchanged part. It is repaired once."""
    try:
        return publish(plan)
    except DamagedSidecarError:
        return publish(_repair(plan))


def _repair(plan: PredictionPlan) -> PredictionPlan:
    """Plan the same attempt again without the damaged parts, and score what that leaves."""
    output = plan.output
    run = output.require_attempt(plan.attempt).run  # A later run may have removed the parts.
    _remove_damaged_parts(output)
    new_plan = plan_prediction(output, plan.model, plan.params, plan.limits)
    log.warning(f"{output.sidecar} was damaged, so {new_plan.waiting:,} file(s) are scored again.")

    predictor = FilePredictor(plan.model, plan.params.top_k, plan.limits, run)
    scored = 0
    with progress("Scored again", new_plan.waiting, "files") as report:

        def on_part(rows: list[Row]) -> None:
            nonlocal scored
            scored += len(rows)
            report(scored)

        for chunks in pending_by_shard(output, plan.attempt).values():
            score_chunks(output, chunks, predictor, on_part)
    return replace(
        new_plan,
        waiting=plan.waiting + new_plan.waiting,
        has_lost_parts=plan.has_lost_parts or new_plan.has_lost_parts,
        started_at=plan.started_at,
    )


def _remove_damaged_parts(output: Output) -> None:
    damaged_parts = [part for part in list_parts(output) if read_part(output, part) is None]
    store.remove(output.parts, [part.name for part in damaged_parts])

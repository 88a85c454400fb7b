"""The step that makes a chosen version the champion."""

from pixkiln.tasks._config.parameters import PromoteParameters
from pixkiln.tasks._prefect.artifacts import publish_page
from pixkiln.tasks._prefect.events import emit_model_event
from pixkiln.tasks._prefect.manual_promotion import MANUAL_REASON, Submission, set_champion
from pixkiln.tasks._prefect.run_names import current_run
from pixkiln.tasks._prefect.steps import log, step
from pixkiln.tasks._reports.pages import escape_markdown


@step
def promote_version(params: PromoteParameters) -> int:
    """Make the version the champion, whatever its scores. Returns the champion's number."""
    promotion = set_champion(params.name, params.version, has_prefect=True, run=_submission())
    champion = promotion.champion
    if promotion.is_changed:
        emit_model_event("promoted", champion.name, champion.number, MANUAL_REASON)
    log.info(promotion.summary)
    page = escape_markdown(promotion.summary)
    publish_page("promotion", page, description=page)
    return champion.number


def _submission() -> Submission | None:
    run = current_run()
    if run is None or run.created is None:
        return None
    # A run that was scheduled for later means the aliases of that time.
    start = run.expected_start_time if run.deployment_id else None
    return Submission(time=max(run.created, start or run.created), is_retry=run.run_count > 1)

"""The step that makes a chosen version the champion."""

from pixkiln.tasks._config.parameters import PromoteParameters
from pixkiln.tasks._prefect.artifacts import publish_page
from pixkiln.tasks._prefect.events import emit_model_event
from pixkiln.tasks._prefect.manual_promotion import MANUAL_REASON, set_champion
from pixkiln.tasks._prefect.steps import log, step
from pixkiln.tasks._reports.pages import escape_markdown


@step
def promote_version(params: PromoteParameters) -> int:
    """Make the version the champion, whatever its scores. Returns its number."""
    version = set_champion(params.name, params.version)
    emit_model_event("promoted", version.name, version.number, MANUAL_REASON)
    outcome = f"Version {version.number} is the champion of {version.name}."
    log.info(outcome)
    publish_page("promotion", escape_markdown(outcome), description=escape_markdown(outcome))
    return version.number

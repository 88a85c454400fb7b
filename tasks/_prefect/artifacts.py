"""Publishing a page on a run in Prefect."""

import logging
from contextlib import suppress
from uuid import UUID

from prefect.artifacts import create_markdown_artifact
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import (
    ArtifactFilter,
    ArtifactFilterFlowRunId,
    ArtifactFilterKey,
)

from pixkiln.tasks._prefect.client import call_prefect
from pixkiln.tasks._system.failures import explain_full_home

log = logging.getLogger(__name__)


def publish_page(key: str, *blocks: str, description: str | None = None) -> None:
    """Publish Markdown blocks as one artifact. A failure is logged, and never fails the run."""
    markdown = "\n\n".join(blocks)
    try:
        call_prefect(lambda _: create_markdown_artifact(markdown, key=key, description=description))
    except Exception as error:
        if not explain_full_home():  # The run itself reports that, in one line.
            log.warning(f"Could not publish the {key} page: {error}")


def remove_page(key: str, run_id: UUID) -> None:
    """Remove the run's artifacts with this key. A failure never fails the run."""
    of_this_run = ArtifactFilter(
        key=ArtifactFilterKey(any_=[key]), flow_run_id=ArtifactFilterFlowRunId(any_=[run_id])
    )

    def remove(client: SyncPrefectClient) -> None:
        for artifact in client.read_artifacts(artifact_filter=of_this_run):
            client.delete_artifact(artifact.id)

    with suppress(Exception):
        call_prefect(remove)

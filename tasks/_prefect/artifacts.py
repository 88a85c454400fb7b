"""Publishing a page on a run in Prefect."""

import logging

from prefect.artifacts import create_markdown_artifact

from pixkiln.tasks._prefect.client import without_retries

log = logging.getLogger(__name__)


def publish_page(key: str, *blocks: str, description: str | None = None) -> None:
    """Publish Markdown blocks as one artifact. A failure is logged, and never fails the run."""
    try:
        with without_retries():
            create_markdown_artifact("\n\n".join(blocks), key=key, description=description)
    except Exception as error:
        log.warning(f"Could not publish the {key} page: {error}")

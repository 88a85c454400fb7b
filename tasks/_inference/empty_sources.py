"""Stopping a run whose source has become empty, as the folder of an unmounted disk does."""

import logging
from collections.abc import Iterable, Sequence

from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._config.settings import Limits
from pixkiln.tasks._inference.fetching import has_image
from pixkiln.tasks._inference.listing import source_covers, source_locations, stream_files
from pixkiln.tasks._inference.output import Output
from pixkiln.tasks._inference.parts import Part, read_part
from pixkiln.tasks._inference.rows import as_valid_utf8
from pixkiln.tasks._system.text import format_list

log = logging.getLogger(__name__)


def check_no_source_emptied(
    output: Output,
    sources: Sequence[str],
    limits: Limits,
    *,
    stale_parts: set[Part],
    has_lost_parts: bool,
) -> None:
    """Fail if a source holds no image, although an earlier run found some in it.

    The rows of such a source can only be in `stale_parts`, which no listed chunk reuses, or in a
    part that is lost.
    """
    if not stale_parts and not has_lost_parts:
        return
    empty_sources = _empty_sources(output, sources, limits)
    if not empty_sources:
        return

    for part in stale_parts:
        paths = [row.path for row in read_part(output, part) or [] if row.status != "ignored"]
        for source in empty_sources:
            escaped_source = as_valid_utf8(source)
            if any(source_covers(escaped_source, path) for path in paths):
                raise _emptied_error(source, f"{output.location} has rows from it")
    if has_lost_parts:
        raise _emptied_error(empty_sources[0], f"{output.location} may have rows from it")
    log.warning(f"There is no image in {format_list(empty_sources)}.")


def _empty_sources(output: Output, sources: Iterable[str], limits: Limits) -> list[str]:
    empty_sources = []
    for source in source_locations(sources):
        files = (file for file in stream_files([source], limits) if not output.owns(file.location))
        if not has_image(files, limits):
            empty_sources.append(source)
    return empty_sources


def _emptied_error(source: str, evidence: str) -> InputError:
    return InputError(
        f"There is no image in {source}, but {evidence}. The output is unchanged. Check that the "
        "source is mounted and complete. If it is meant to be empty, leave it out of the run."
    )

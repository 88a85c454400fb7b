"""Where a search is stored, and finding it again."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pixkiln.tasks._config.search_spaces import Range, Space
from pixkiln.tasks._launch.staging import job_settings
from pixkiln.tasks._system.home import fingerprint, home
from pixkiln.tasks._system.waiting import announced_lock
from pixkiln.tasks._tuning.search import Training


@contextmanager
def locked_study_file(
    default: Training, space: Space, search_id: str | None, fresh_run: str | None
) -> Iterator[Path]:
    """The same data, settings and space lead to the same file, whatever the run's limits.

    `fresh_run` is the flow run, if it asks to start over. Its retry does not start over again.
    """
    settings = job_settings(default.request.name, default.plan, default.data)
    dimensions = {
        key: vars(each) if isinstance(each, Range) else each for key, each in space.items()
    }
    key = fingerprint(settings, dimensions, search_id)[:32]
    with announced_lock(f"search-{key}", "another run is working on the same search"):
        folder = home() / "searches" / key
        marker = folder / f"fresh-{fresh_run}"
        if fresh_run and not marker.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            marker.touch()
        yield folder / "study.db"

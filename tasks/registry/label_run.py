"""The MLflow run in a model's experiment whose artifacts hold its labels.

A file is named after its hash and never changes. It counts once a tag of the run names it, which
the database sets in one step. So writers need no lock, and a killed one leaves only unused files.
"""

import shutil
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pixkiln.model_zoo.atomic import atomic_folder
from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.tasks.config.settings import load_settings
from pixkiln.tasks.registry.connection import RegistryDownError, transferring, with_retries
from pixkiln.tasks.registry.runs import Runs
from pixkiln.tasks.registry.version import JOB_KEY_TAG
from pixkiln.tasks.runtime.home import (
    cache,
    file_sha256,
    is_intact,
    lock,
    protect_from_pruning,
    record_checksums,
)

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

LABEL_BATCH_TAG = "pixkiln.label_batch"
"""On a version: the number of the store's newest batch when its training began."""

_JOB_KEY = "labels"
_NAME_LENGTH = 32


def label_cache() -> Path:
    return cache() / "labels"


@dataclass
class LabelRun:
    """Files are referred to as RUN/NAME, since two first writers may each have made a run."""

    model: str
    timeout_seconds: float
    """How long a request waits for an outage to end."""

    def tags(self) -> dict[str, str]:
        """Empty if the model has no labels. Reading creates nothing."""
        return {key: value for run in self._runs() for key, value in run.data.tags.items()}

    def set_tag(self, key: str, value: str) -> None:
        run_id = self._run_id
        with_retries(lambda mlflow: mlflow.set_tag(run_id, key, value), self.timeout_seconds)

    def upload(self, path: Path) -> str:
        """Store a scratch file, which is renamed. Returns its reference."""
        run_id = self._run_id
        named = path.rename(path.with_name(_hash_of(path) + "".join(path.suffixes)))
        with transferring():
            with_retries(
                lambda mlflow: mlflow.log_artifact(run_id, str(named)), self.timeout_seconds
            )
        named.unlink()
        return f"{run_id}/{named.name}"

    def protect_cache(self, run_ids: set[str]) -> None:
        """Call this before `fetch`. One lock for each file would use up the file descriptors."""
        for folder in (label_cache() / Path(run_id).name for run_id in run_ids):
            while not protect_from_pruning(folder):
                folder.mkdir(parents=True, exist_ok=True)

    def fetch(self, reference: str) -> Path:
        """The file's copy in the cache."""
        run_id, name = Path(reference).parts[-2:]
        entry = label_cache() / run_id / name.partition(".")[0]
        if not is_intact(entry):
            with lock(f"labels-{name[:2]}", "another run is downloading labels"):
                if not is_intact(entry):
                    with atomic_folder(entry) as draft:
                        self._download(run_id, name, draft)
                        record_checksums(entry, draft)
        return entry / name

    def _download(self, run_id: str, name: str, folder: Path) -> None:
        with tempfile.TemporaryDirectory(dir=folder) as scratch, transferring():
            try:
                found = with_retries(
                    lambda mlflow: mlflow.download_artifacts(run_id, name, scratch),
                    self.timeout_seconds,
                )
            except RegistryDownError:
                raise
            except PixkilnError as error:
                raise self._lost(run_id, name, f"cannot be read here. {error}") from None
            if not name.startswith(_hash_of(Path(found))):
                raise self._lost(run_id, name, "is damaged.")
            shutil.move(found, folder / name)

    def _lost(self, run_id: str, name: str, problem: str) -> PixkilnError:
        return PixkilnError(
            f'The labels of "{self.model}" need {name} in MLflow\'s run {run_id}, which {problem} '
            "Let this worker reach MLflow's artifacts, or restore the file from a backup."
        )

    @cached_property
    def _run_id(self) -> str:
        existing = self._runs()
        if existing:
            return str(existing[0].info.run_id)
        runs = Runs(self.timeout_seconds)
        run_id = runs.open(
            model=self.model,
            job_key=_JOB_KEY,
            title="labels (do not delete)",
            parameters={},
            tags={},
            artifact_root=load_settings().artifact_root,
        )
        runs.close(run_id, "FINISHED")
        return run_id

    def _runs(self) -> list["Run"]:
        from mlflow.entities import ViewType

        def call(mlflow: "MlflowClient") -> list["Run"]:
            experiment = mlflow.get_experiment_by_name(self.model)
            if experiment is None:
                return []
            query = f"tags.`{JOB_KEY_TAG}` = '{_JOB_KEY}'"
            return list(mlflow.search_runs([experiment.experiment_id], query, ViewType.ALL))

        runs = with_retries(call, self.timeout_seconds)
        for run in runs:
            # Going on without them would train a worse model, and nobody would know why.
            if run.info.lifecycle_stage != "active":
                raise PixkilnError(
                    f'The labels of "{self.model}" are in MLflow\'s run {run.info.run_id}, which '
                    "is deleted. Restore it in MLflow, or remove it for good with `mlflow gc`."
                )
        return sorted(runs, key=lambda run: run.info.run_id)


def _hash_of(path: Path) -> str:
    return file_sha256(path)[:_NAME_LENGTH]

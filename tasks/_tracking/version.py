"""A registered version as a plain record, and the names of its tags. This imports no mlflow."""

from dataclasses import dataclass

from pixkiln.tasks._system.home import fingerprint

WEIGHTS_TAG = "pixkiln.weights_sha256"
DATASET_TAG = "pixkiln.dataset_digest"
SETTINGS_TAG = "pixkiln.settings_digest"
TARGET_TAG = "pixkiln.target_accuracy"
"""Only a calibrated model has this."""
VERDICT_TAG = "pixkiln.verdict"


@dataclass(frozen=True, kw_only=True)
class ModelVersion:
    """A registered version of a model."""

    name: str
    number: int
    run_id: str
    tags: dict[str, str]

    @property
    def uri(self) -> str:
        return f"models:/{self.name}/{self.number}"

    @property
    def cache_key(self) -> str:
        return fingerprint(self.run_id, self.tags.get(WEIGHTS_TAG))

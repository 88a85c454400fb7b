"""A registered version as a plain record, and the names of its tags. This imports no mlflow."""

import json
from dataclasses import dataclass

from pixkiln.tasks.runtime.home import fingerprint

WEIGHTS_TAG = "pixkiln.weights_sha256"
DATASET_TAG = "pixkiln.dataset_digest"
SETTINGS_TAG = "pixkiln.settings_digest"
TARGET_TAG = "pixkiln.target_accuracy"
"""Only a calibrated model has this."""
VERDICT_TAG = "pixkiln.verdict"
ACCURACY_TAG = "pixkiln.test_accuracy"
RECIPE_TAG = "pixkiln.recipe"
COMMAND_TAG = "pixkiln.command"
"""Versions from release 0.1 lack this."""
EXPERIMENT_TAG = "pixkiln.experiment"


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
    def is_experiment(self) -> bool:
        """Whether it was trained with `no_promote`."""
        return self.tags.get(EXPERIMENT_TAG) == "true"

    @property
    def was_promoted(self) -> bool:
        """Whether the gate had promoted it when this record was read."""
        verdict = self.tags.get(VERDICT_TAG)
        return bool(verdict and json.loads(verdict)["promoted"])

    @property
    def cache_key(self) -> str:
        return fingerprint(self.run_id, self.tags.get(WEIGHTS_TAG))

"""A registered version as a plain record, and the name of each tag that pixkiln sets in MLflow."""

import json
from dataclasses import dataclass
from datetime import datetime

from pixkiln.tasks.runtime.home import fingerprint

# What a version is, and how it was made.
WEIGHTS_TAG = "pixkiln.weights_sha256"
RECIPE_TAG = "pixkiln.recipe"
COMMAND_TAG = "pixkiln.command"
"""Versions from release 0.1 lack this."""
CODE_VERSION_TAG = "pixkiln.code_version"
FLOW_RUN_TAG = "pixkiln.flow_run_url"
RECORD_TAG = "pixkiln.training_record"
"""The name of that artifact. Versions from releases 0.1 and 0.2 have none."""

# How a later run finds its model, and sees what has changed. Releases 0.1 and 0.2 set only the
# first two.
DATASET_TAG = "pixkiln.dataset_digest"
SETTINGS_TAG = "pixkiln.settings_digest"
SOURCE_TAG = "pixkiln.source_digest"
HARDWARE_TAG = "pixkiln.hardware"
PLACE_TAG = "pixkiln.dataset_place"
"""A digest of where the dataset was."""
NAMED_AFTER_TAG = "pixkiln.named_after"
"""The dataset's file name, on a version whose model was found or named by that."""

# How a version scored, and what became of it.
ACCURACY_TAG = "pixkiln.test_accuracy"
TARGET_TAG = "pixkiln.target_accuracy"
"""Only a calibrated model has this."""
RECALL_TAG = "pixkiln.target_recall"
"""A JSON object, by class. Only a model with a target recall has this."""
REFUTED_TAG = "pixkiln.promise_refuted"
"""Whether the test split refuted the target accuracy. Absent if there was no threshold to check."""
VERDICT_TAG = "pixkiln.verdict"
EXPERIMENT_TAG = "pixkiln.experiment"
TERMS_TAG = "pixkiln.gate_terms"
"""On a version that has waited for approval: the champion that it beat, and the gate's limits."""

# On a run, which also has CODE_VERSION_TAG and FLOW_RUN_TAG.
JOB_KEY_TAG = "pixkiln.job"
JOB_ID_TAG = "pixkiln.job_id"
PARENT_RUN_TAG = "mlflow.parentRunId"

# On a registered model.
LOCK_TAG_PREFIX = "pixkiln.lock."
CHANGE_TAG_PREFIX = "pixkiln.champion."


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
    def is_refuted(self) -> bool:
        """Whether the test images refuted its target accuracy."""
        return self.tags.get(REFUTED_TAG) == "true"

    @property
    def was_promoted(self) -> bool:
        """Whether the gate or an approval had promoted it when this record was read."""
        verdict = self.tags.get(VERDICT_TAG)
        return bool(verdict and json.loads(verdict)["promoted"])

    @property
    def cache_key(self) -> str:
        return fingerprint(self.run_id, self.tags.get(WEIGHTS_TAG))


@dataclass(frozen=True, kw_only=True)
class ListedVersion(ModelVersion):
    """A version, with its aliases and the time of its registration."""

    aliases: list[str]
    registered: datetime


@dataclass(frozen=True, kw_only=True)
class ModelSummary:
    """A registered model, with the versions that say how it stands."""

    name: str
    newest: ListedVersion
    champion: ListedVersion | None
    champion_since: datetime | None
    pending: int | None


def number_of(version: ModelVersion | None) -> int | None:
    return version.number if version else None

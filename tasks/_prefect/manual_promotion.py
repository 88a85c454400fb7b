"""Changing a model's champion by hand, for the commands and for the flow `promote`."""

import shlex

from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._prefect.locks import promotion_lock
from pixkiln.tasks._tracking.version import ModelVersion

MANUAL_REASON = "By hand."


def set_champion(name: str, number_or_alias: int | str) -> ModelVersion:
    from pixkiln.tasks._tracking import registry  # Imports mlflow.

    with promotion_lock(name, timeout_seconds=0):
        version = registry.require(name, number_or_alias)
        champion = registry.find(name, "champion")
        if number_or_alias == "previous" and champion and champion.number == version.number:
            raise InputError(
                f"Version {version.number} is already the champion of {name}, and also the "
                "previous one: the alias was moved in MLflow. Nothing was changed. To choose "
                f"another version, run: pixkiln promote {shlex.quote(name)} VERSION"
            )
        registry.make_champion(version)
    registry.refresh_snapshot()
    return version

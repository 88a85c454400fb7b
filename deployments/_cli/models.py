"""The commands that change a model's champion manually."""

import re
import shlex

from pixkiln.deployments._cli.output import Json, show
from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._config.parameters import MODEL_NAME


def promote(name: str, version: int, /, *, json: Json = False) -> None:
    """Make a version the champion, whatever its scores.

    Example:
      pixkiln promote tiles 7
    """
    _set_champion(name, version, json)


def rollback(name: str, /, *, json: Json = False) -> None:
    """Make the previous champion the champion again. A second rollback undoes the first."""
    _set_champion(name, "previous", json)


def _set_champion(name: str, number_or_alias: int | str, json: bool) -> None:
    from pixkiln.deployments._stack import connect  # Imports psutil.

    if not re.fullmatch(MODEL_NAME, name):
        raise InputError(f'"{name}" is not the name of a model.')
    has_prefect = connect.use_servers()
    if has_prefect:
        connect.check_prefect()

    from pixkiln.tasks._prefect.locks import promotion_lock  # Can import Prefect.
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

    if has_prefect:
        from pixkiln.tasks._prefect.events import emit_model_event  # Imports Prefect.

        emit_model_event("promoted", name, version.number, "By hand.")
    record = {"name": name, "version": version.number}
    show(json, record, f"Version {version.number} is the champion of {name}.")

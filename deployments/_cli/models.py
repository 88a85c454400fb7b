"""The commands that list the registered models, and change a model's champion manually."""

import re

from pixkiln.deployments._cli.output import Json, show
from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._config.parameters import MODEL_NAME

_ALIASES = ("challenger", "previous")


def models(name: str | None = None, /, *, json: Json = False) -> None:
    """List the registered models, or one model's versions and how each was made.

    Examples:
      pixkiln models
      pixkiln models tiles
    """
    from pixkiln.deployments._stack import connect  # Imports psutil.

    if name is not None:
        _check_name(name)
    connect.use_servers()

    from pixkiln.deployments._cli import model_listing  # Imports mlflow.

    if name is None:
        model_listing.show_models(json)
    else:
        model_listing.show_versions(name, json)


def promote(name: str, version: str, /, *, json: Json = False) -> None:
    """Make a version the champion, regardless of its scores.

    VERSION is its number, challenger, or previous for a rollback.

    Examples:
      pixkiln promote tiles 7
      pixkiln promote tiles challenger
    """
    if version.isdecimal():
        _set_champion(name, int(version), json)
    elif version in _ALIASES:
        _set_champion(name, version, json)
    else:
        raise InputError(f'VERSION is "{version}". Give a number, {" or ".join(_ALIASES)}.')


def rollback(name: str, /, *, json: Json = False) -> None:
    """Make the previous champion the champion again. A second rollback undoes the first."""
    _set_champion(name, "previous", json)


def _check_name(name: str) -> None:
    if not re.fullmatch(MODEL_NAME, name):
        raise InputError(f'"{name}" is not the name of a model.')


def _set_champion(name: str, number_or_alias: int | str, json: bool) -> None:
    from pixkiln.deployments._stack import connect  # Imports psutil.
    from pixkiln.tasks._prefect.manual_promotion import MANUAL_REASON, set_champion

    _check_name(name)
    has_prefect = connect.use_servers()
    if has_prefect:
        connect.check_prefect()

    promotion = set_champion(name, number_or_alias, has_prefect=has_prefect)
    number = promotion.champion.number
    if has_prefect and promotion.is_changed:
        from pixkiln.tasks._prefect.events import emit_model_event  # Imports Prefect.

        emit_model_event("promoted", name, number, MANUAL_REASON)
    show(json, {"name": name, "version": number}, promotion.summary)

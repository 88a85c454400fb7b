"""pixkiln's names on a Prefect server, and the prefix that keeps them apart from others'."""

import os
import re
import shlex

from pixkiln.model_zoo.errors import InputError

PREFIX_VARIABLE = "PIXKILN_NAME_PREFIX"
POOLS = ("gpu", "cpu")


def name_prefix() -> str:
    prefix = os.environ.get(PREFIX_VARIABLE, "")
    # Prefect reserves the names of work pools that start with "prefect".
    if prefix and not re.fullmatch(r"(?!prefect)[a-z0-9][a-z0-9-]{0,39}", prefix):
        raise InputError(
            f'{PREFIX_VARIABLE} is "{prefix}". Use up to 40 lower-case letters, digits and '
            'dashes, and do not start with "prefect".'
        )
    return prefix


def prefixed(name: str) -> str:
    """The name that a work pool, work queue or deployment of `prefect.yaml` has on the server."""
    prefix = name_prefix()
    return f"{prefix}-{name}" if prefix else name


def worker_command(pool: str) -> str:
    """The shell line that starts a worker for a pool. Only pixkiln's own stops its jobs cleanly."""
    setting = f"{PREFIX_VARIABLE}={name_prefix()} " if name_prefix() else ""
    for role in POOLS:
        if prefixed(role) == pool:
            return f"{setting}pixkiln worker {role}"
    return f"prefect worker start --pool {shlex.quote(pool)}"

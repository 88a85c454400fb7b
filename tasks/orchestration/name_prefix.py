"""The prefix that keeps pixkiln's names apart from others' on a shared Prefect server."""

import os
import re

from pixkiln.model_zoo.errors import InputError

PREFIX_VARIABLE = "PIXKILN_NAME_PREFIX"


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

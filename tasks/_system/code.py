"""The copy of model_zoo that travels with each job and each registered model."""

import hashlib
from functools import cache
from importlib.metadata import version
from pathlib import Path

from pixkiln import model_zoo


@cache
def model_zoo_files() -> dict[str, bytes]:
    root = Path(model_zoo.__file__).parent
    return {p.relative_to(root).as_posix(): p.read_bytes() for p in sorted(root.rglob("*.py"))}


def code_version() -> str:
    """The release, and a digest that also tells edited checkouts apart."""
    digest = hashlib.sha256(b"".join(model_zoo_files().values())).hexdigest()
    return f"{version('pixkiln')}+{digest[:12]}"

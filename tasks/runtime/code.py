"""The source of model_zoo, which is copied into each job and each registered model."""

import hashlib
from functools import cache
from importlib.metadata import version
from pathlib import Path

from pixkiln import model_zoo


@cache
def model_zoo_files() -> dict[str, bytes]:
    """The content of each Python file, by its path inside model_zoo."""
    root = Path(model_zoo.__file__).parent
    paths = sorted(root.rglob("*.py"))
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}


def code_version() -> str:
    """pixkiln's version plus a digest of model_zoo, so that an edited checkout differs too."""
    digest = hashlib.sha256(b"".join(model_zoo_files().values())).hexdigest()
    return f"{version('pixkiln')}+{digest[:12]}"

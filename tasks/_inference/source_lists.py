"""Keeping a long list of sources in the sidecar, because Prefect caps parameters at 512 KB.

A run then gets the stored list's location as its only source. Its shards and its retries find the
list there, since they all see the output.
"""

import gzip
import hashlib
import json
import re
from collections.abc import Iterable, Iterator

from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._inference.output import Output
from pixkiln.tasks._storage import store

_MAX_PARAMETER_BYTES = 2**16
_LIST_LOCATION = re.compile(r"[._]pixkiln/sources-(?P<digest>[0-9a-f]{16})\.json\.gz\Z")


def store_if_long(sources: list[str], output: Output) -> list[str]:
    """Return sources that mean the same, and that are short enough for a run's parameter."""
    encoded = json.dumps(sources).encode()
    if len(encoded) <= _MAX_PARAMETER_BYTES:
        return sources
    content = gzip.compress(encoded, mtime=0)  # Without a time, the same list has the same name.
    location = f"{output.sidecar}/sources-{_digest(content)}.json.gz"
    store.write(location, content)
    return [location]


def expand_stored_lists(sources: Iterable[str]) -> Iterator[str]:
    """Yield the sources, with those of a stored list in place of its location."""
    for source in sources:
        match = _LIST_LOCATION.search(source)
        if not match:
            yield source
            continue
        content = store.read(source) or b""
        if _digest(content) != match["digest"]:
            raise InputError(
                f"{source}, the list of this run's images, is missing or damaged. Run the same "
                "`pixkiln predict` command again, which writes it anew."
            )
        yield from json.loads(gzip.decompress(content))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]

"""Where predictions go, and the sidecar's index of what is there."""

import json
import re
import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pixkiln.model_zoo._card import check_version
from pixkiln.model_zoo._errors import InputError, PixkilnError
from pixkiln.tasks._storage import store
from pixkiln.tasks._storage.paths import check_writable, is_s3, local_path
from pixkiln.tasks._storage.store import describe_file

FORMAT_VERSION = 1
SUFFIXES = (".csv", ".jsonl", ".parquet")
MARKER = "_SUCCESS"
_PINS_KEPT = 50
_PUBLISHED = re.compile(rf"part-\d{{5,}}\.parquet|{MARKER}")


class TakenOverError(PixkilnError):
    """A later run has begun on the same output."""


@dataclass(kw_only=True)
class Index:
    attempt: str = ""
    """The newest start of a run. Only that one may publish."""
    run: str = ""
    pins: dict[str, str] = field(default_factory=dict)
    """For recent flow runs, the model that each began with."""
    parts: str = ""
    """A digest of the parts that were published."""
    stamps: dict[str, str] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    versions: dict[str, int] = field(default_factory=dict)
    last_mix: dict[str, Any] | None = None


class Output:
    """A file or a folder of predictions, with its sidecar."""

    def __init__(self, text: str) -> None:
        self.location = text.rstrip("/") if is_s3(text) else str(local_path(text))
        is_bucket = is_s3(text) and self.location.count("/") == 2
        is_folder = text.endswith("/") or is_bucket or Path(self.location).is_dir()
        self.suffix = "" if is_folder else Path(self.location).suffix.lower()
        if self.suffix not in ("", *SUFFIXES):
            raise InputError(
                f"The output {self.location} must end in .csv, .jsonl or .parquet, or in a slash "
                "for a folder."
            )
        self.sidecar = self.location + (".pixkiln" if self.suffix else "/_pixkiln")
        self.parts, self.todo = f"{self.sidecar}/parts", f"{self.sidecar}/todo"
        self._index = f"{self.sidecar}/index.json"
        self.attempt = ""
        """This process's, once it has written the index."""

    def check(self) -> None:
        if not is_s3(self.location):
            check_writable(Path(self.sidecar))
        if self.read_index() is None and self.stamps():
            raise InputError(
                f"{self.location} holds data, and there is no {self.sidecar} to show that pixkiln "
                "wrote it. Choose another output."
            )

    def holds(self, location: str) -> bool:
        if not location.startswith(self.location):
            return False
        if location == self.location or location.startswith(f"{self.sidecar}/"):
            return True
        return not self.suffix and bool(_PUBLISHED.fullmatch(location, len(self.location) + 1))

    def published_names(self) -> list[str]:
        return list(filter(_PUBLISHED.fullmatch, store.names_in(self.location)))

    def stamps(self) -> dict[str, str]:
        """Of the files that readers see. An empty file in the place of a table does not count."""
        if self.suffix:
            file = describe_file(self.location, "")
            return {self.location: file.stamp} if file.size else {}
        locations = (f"{self.location}/{name}" for name in self.published_names())
        return {location: describe_file(location, "").stamp for location in locations}

    def read_index(self) -> Index | None:
        if (content := store.read(self._index)) is None:
            return None
        try:
            stored = json.loads(content)
            check_version("prediction output", stored.pop("format_version"), FORMAT_VERSION)
            return Index(**stored)
        except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError):
            return Index()  # The parts, which cost the time, do not depend on it.

    def write_index(self, index: Index) -> None:
        stored = {"format_version": FORMAT_VERSION, **asdict(index)}
        store.write(self._index, json.dumps(stored, indent=1).encode())

    def pinned_model(self, run: str) -> str | None:
        """The model that this flow run began with, if it is being retried."""
        index = self.read_index() or Index()
        return index.pins.get(run)

    def begin_attempt(self, run: str, model: str) -> None:
        """Take over the output for a new attempt of a flow run, and pin the run's model."""
        index = self.read_index() or Index()
        index.attempt = uuid.uuid4().hex[:8]
        index.run = run
        pins = [*index.pins.items(), (run, model)]
        index.pins = dict(pins[-_PINS_KEPT:])
        self.write_index(index)
        self.attempt = index.attempt

    def index_of(self, attempt: str) -> Index:
        if (index := self.read_index()) is None:
            raise PixkilnError(f"{self.sidecar} is not here. Every worker must see the output.")
        if index.attempt != attempt:
            raise TakenOverError(f"A later run has taken over {self.location}.")
        return index

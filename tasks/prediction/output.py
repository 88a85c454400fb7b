"""A prediction run's output, and its sidecar.

The sidecar is a folder beside or inside the output. It holds what lets a run reuse earlier rows
and share its work: `parts/` has the scored chunks, `todo/` has the pending chunks, `receipts/` says
which dropped rows are saved, `history/` has every row of an output that is appended to, and
`index.json` says which run owns the output and what was last published.
"""

import gzip
import hashlib
import json
import re
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from datetime import date
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from pixkiln.model_zoo.card import check_version
from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.tasks.prediction.drift import ClassDistribution
from pixkiln.tasks.storage import store
from pixkiln.tasks.storage.base import check_writable, is_s3, local_path

FORMAT_VERSION = 3
SUCCESS_FILE = "_SUCCESS"
"""Written last into an output folder, to show that the folder is complete."""
DATE_FIELD = "{date}"

_TABLE_SUFFIXES = (".csv", ".jsonl", ".parquet")
_MAX_PINS = 50
_STAMP_THREADS = 16
_PUBLISHED_NAME = re.compile(rf"part-\d{{5,}}\.parquet|{SUCCESS_FILE}")
_MALFORMED_INDEX_ERRORS = (
    json.JSONDecodeError,
    UnicodeError,
    ValidationError,
    KeyError,
    TypeError,
    AttributeError,
)

_MAX_PARAMETER_BYTES = 2**16
_LIST_LOCATION = re.compile(r"[._]pixkiln/sources-(?P<digest>[0-9a-f]{16})\.json\.gz\Z")


class TakenOverError(PixkilnError):
    """A later run has started on the same output."""


class DamagedSidecarError(PixkilnError):
    """A part or a pending chunk is missing or damaged, so its files must be scored again."""

    def __init__(self, location: str) -> None:
        super().__init__(f"{location} is missing or damaged. Check its storage, and run it again.")


@dataclass(kw_only=True)
class Index:
    """The sidecar's `index.json`. The names of the fields are its stored keys."""

    attempt: str = ""
    """The ID of the latest start or retry of a run. Only that attempt may publish."""
    run: str = ""
    """The flow run that the attempt belongs to."""
    pins: dict[str, str] = field(default_factory=dict)
    """For each recent flow run, the model that it started with."""
    parts: str = ""
    """A digest of the parts that were published."""
    part_names: list[str] = field(default_factory=list)
    """Their file names. Formats 1 and 2 have only the digest."""
    stamps: dict[str, str] = field(default_factory=dict)
    """The stamp of each published file, which shows whether somebody has changed it since."""
    counts: dict[str, int] = field(default_factory=dict)
    """How many files are `ok`, `ignored` and `failed`."""
    versions: dict[str, int] = field(default_factory=dict)
    """How many images each version of the model has scored."""
    failures: dict[str, str] = field(default_factory=dict)
    """The error of a few of the failed files, by path, so that a rerun can name them too."""
    last_mix: ClassDistribution | None = None
    """The predictions of the last run that scored any image."""
    appended: int = 0
    """How many of the history's batches are published. `counts` are then those of one run."""

    def describes_rows(self) -> bool:
        """Whether it has all that a report needs. The first release stored no `failures`."""
        return (
            self.counts.keys() == {"ok", "ignored", "failed"}
            and self.counts["ok"] == sum(self.versions.values())
            and bool(self.counts["failed"]) == bool(self.failures)
        )


_INDEX_READER = TypeAdapter(Index)


class Output:
    """A file or a folder of predictions, with its sidecar. A folder has an empty `suffix`."""

    def __init__(self, path: str) -> None:
        self.location = path.rstrip("/") if is_s3(path) else str(local_path(path))
        is_bucket = is_s3(path) and self.location.count("/") == 2
        is_folder = path.endswith("/") or is_bucket or Path(self.location).is_dir()
        self.suffix = "" if is_folder else Path(self.location).suffix.lower()
        if self.suffix and self.suffix not in _TABLE_SUFFIXES:
            raise InputError(
                f"The output {self.location} must end in .csv, .jsonl or .parquet, or in a slash "
                "for a folder."
            )
        self.sidecar = f"{self.location}.pixkiln" if self.suffix else f"{self.location}/_pixkiln"
        self.parts = f"{self.sidecar}/parts"
        self.pending = f"{self.sidecar}/todo"
        self.receipts = f"{self.sidecar}/receipts"
        self.history = f"{self.sidecar}/history"
        self._index_file = f"{self.sidecar}/index.json"
        self.attempt = ""
        """The attempt that this process has started with `begin_attempt`."""
        self._index_at_start: Index | None = None

    def check(self, *, append: bool = False) -> None:
        """Fail if the output cannot be written, or if it holds data that the run would destroy."""
        if not is_s3(self.location):
            check_writable(Path(self.sidecar))
        index = self.read_index()
        has_history = bool(index and index.appended) or bool(store.names_in(self.history))
        if has_history and not append:
            raise InputError(
                f"{self.location} keeps the rows of all earlier runs, which this run would remove. "
                "Turn on append (--append), or choose another output."
            )
        has_sidecar = index is not None or has_history or bool(store.names_in(self.parts))
        if not has_sidecar and self.published_stamps():
            raise InputError(
                f"{self.location} holds data, and there is no {self.sidecar} to show that pixkiln "
                "wrote it. Choose another output."
            )

    def owns(self, location: str) -> bool:
        """Whether a file belongs to this output, which may lie inside a source folder."""
        if not location.startswith(self.location):
            return False
        if location == self.location or location.startswith(f"{self.sidecar}/"):
            return True
        if self.suffix:
            return False
        name = location[len(self.location) + 1 :]
        return _PUBLISHED_NAME.fullmatch(name) is not None

    def published_names(self) -> list[str]:
        """The files that a run has published in an output folder."""
        return [name for name in store.names_in(self.location) if _PUBLISHED_NAME.fullmatch(name)]

    def published_stamps(self) -> dict[str, str]:
        """The stamp of each file that users read, by location. An empty table does not count."""
        if self.suffix:
            file = store.describe_file(self.location, "")
            return {self.location: file.stamp} if file.size else {}
        locations = [f"{self.location}/{name}" for name in self.published_names()]
        with ThreadPoolExecutor(_STAMP_THREADS) as pool:  # A folder gains a file each night.
            files = pool.map(lambda location: store.describe_file(location, ""), locations)
            return {file.location: file.stamp for file in files}

    def read_index(self) -> Index | None:
        content = store.read(self._index_file)
        if content is None:
            return None
        try:
            stored = json.loads(content)
            check_version("prediction output", stored.pop("format_version"), FORMAT_VERSION)
            return _INDEX_READER.validate_python(stored)
        except _MALFORMED_INDEX_ERRORS:
            # A damaged index costs little: the parts, which are slow to make, do not depend on it.
            return Index()

    def write_index(self, index: Index) -> None:
        stored = {"format_version": FORMAT_VERSION, **asdict(index)}
        store.write(self._index_file, json.dumps(stored, indent=1).encode())

    def pinned_model(self, run: str) -> str | None:
        """The model that this flow run started with, if it is being retried."""
        index = self.read_index() or Index()
        return index.pins.get(run)

    def begin_attempt(self, run: str, model: str) -> None:
        """Take over the output for a new attempt of a flow run, and pin the run's model."""
        index = self.read_index() or Index()
        index.attempt = uuid.uuid4().hex[:8]
        index.run = run
        pins = [*index.pins.items(), (run, model)]
        index.pins = dict(pins[-_MAX_PINS:])
        self.write_index(index)
        self.attempt = index.attempt
        self._index_at_start = index

    def require_attempt(self, attempt: str) -> Index:
        """Fail unless this attempt still owns the output. Returns the index."""
        index = self.read_index()
        is_lost = index is None or not index.attempt
        if is_lost and self._index_at_start:  # The process that began the attempt restores it.
            self.write_index(self._index_at_start)
            index = self.read_index()
        if index is None:
            raise PixkilnError(
                f"{self.sidecar} does not exist on this worker. Every worker must be able to "
                "reach the output."
            )
        if index.attempt != attempt:
            raise TakenOverError(f"A later run has taken over {self.location}.")
        return index


def with_date(output: str, day: date) -> str:
    return output.replace(DATE_FIELD, day.isoformat())


def store_if_long(sources: list[str], output: Output) -> list[str]:
    """Return sources that mean the same, and that are short enough for a run's parameter.

    Prefect caps parameters, so a long list is stored in the sidecar, which shards and retries see.
    """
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

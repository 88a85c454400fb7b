"""The models of a server. Each registered one has a thread that follows its alias."""

import json
import logging
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from pixkiln.model_zoo.atomic import write_json
from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.tasks.jobs.housekeeping import discard_cache_entry
from pixkiln.tasks.registry.address import registry_uri
from pixkiln.tasks.registry.connection import RegistryDownError
from pixkiln.tasks.registry.references import resolve_model
from pixkiln.tasks.registry.registry import Registry, parse_reference
from pixkiln.tasks.registry.version import ModelVersion
from pixkiln.tasks.runtime.failures import expected_failures, mask_passwords
from pixkiln.tasks.runtime.home import cache, cache_entry, fingerprint, is_cached
from pixkiln.tasks.serving.versions import LoadedVersion, free_memory, loading
from pixkiln.tasks.storage.base import local_path

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
SILENCE_SECONDS = 5.0
"""A registry that takes longer to answer is reported, long before the request times out."""
SWITCH_SECONDS = 15.0
_MIN_POLLS_BEFORE_RELOAD = 5
_MAX_SECONDS_BEFORE_RELOAD = 60
_CACHED_VERSIONS = 2
"""The one in use, and the one that a rollback would need."""
_FORMAT_VERSION = 1


class ServedModel:
    """A name in the server's routes. For a folder, it never changes."""

    def __init__(self, name: str, current: LoadedVersion | None = None) -> None:
        self.name = name
        self.current = current
        """A request reads this once, and so gets all its answers from one version."""

    @property
    def problem(self) -> str | None:
        """Why `current` may not be the version that was asked for."""
        return None


class Follower(ServedModel):
    """A registered model. Whatever goes wrong, the version in use stays until another is ready."""

    def __init__(self, name: str, which: str | int, *, is_awaited: bool = False) -> None:
        super().__init__(name)
        self._is_awaited = is_awaited
        """Whether the name may be registered later."""
        self._registered_name = name
        self._which = which
        self._registry = Registry()
        self._problem: str | None = None
        self._waiting: tuple[float, str] | None = None
        """When the call in progress is overdue, and the problem to report from then on."""
        self._served: list[ModelVersion] = []
        """The last is the one in use."""
        self._unusable: ModelVersion | None = None
        self._unusable_reason = ""
        self._reload_at = 0.0
        self._replaced: weakref.ref[LoadedVersion] | None = None
        key = fingerprint(_FORMAT_VERSION, registry_uri(), name, which)
        self._record = cache() / "served" / f"{key[:32]}.json"

    @property
    def reference(self) -> str:
        if self._which == "champion":
            return self._registered_name
        is_alias = isinstance(self._which, str) and self._which != "latest"
        return f"{self._registered_name}{'@' if is_alias else '/'}{self._which}"

    @property
    def problem(self) -> str | None:
        waiting = self._waiting
        return waiting[1] if waiting and time.monotonic() > waiting[0] else self._problem

    @contextmanager
    def _overdue_after(self, seconds: float, problem: str) -> Iterator[None]:
        self._waiting = (time.monotonic() + seconds, problem)
        try:
            yield
        finally:
            self._waiting = None

    def follow(self, started: Future[None], stop: threading.Event) -> None:
        """`started` is set after the first attempt. It gets the error if waiting cannot help."""
        try:
            self._start()
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(None)
        while not stop.wait(POLL_SECONDS):
            if not (self.current and isinstance(self._which, int) and not self._problem):
                self._check()
            if self._replaced:
                if self._replaced() is None:  # Its last request is answered.
                    self._replaced = None
                free_memory()

    def _start(self) -> None:
        try:
            with expected_failures():
                # An alias may come later, but a wrong name or number is a mistake.
                which = self._which if isinstance(self._which, int) else "latest"
                look_up = self._registry.find if self._is_awaited else self._registry.require
                look_up(self._registered_name, which)
        except InputError:
            raise
        except Exception as error:
            self._report(_describe(error))
            self._resume()
            return
        self._check()
        if self._unusable:
            self._resume()

    def _resume(self) -> None:
        """Go on with the version that the last server used, if the cache still has it."""
        with suppress(Exception):  # There is a problem to report already.
            version = ModelVersion(**json.loads(self._record.read_bytes()))
            if is_cached(_folder_of(version)):
                self._switch_to(version)

    def _check(self) -> None:
        try:
            with expected_failures():
                self._report(self._update(self._ask()))
        except Exception as error:  # Nothing may end this thread.
            self._report(_describe(error))

    def _ask(self) -> ModelVersion:
        with self._overdue_after(SILENCE_SECONDS, "The registry does not answer."):
            return self._registry.require(self._registered_name, self._which)

    def _update(self, wanted: ModelVersion) -> str | None:
        """Returns the reason if `wanted` cannot be used."""
        if self._served and _is_same(wanted, self._served[-1]):
            return None
        start = time.monotonic()
        if self._unusable and _is_same(wanted, self._unusable) and start < self._reload_at:
            return self._unusable_reason
        slow = f"Version {wanted.number} is still loading."
        try:
            with expected_failures(), self._overdue_after(SWITCH_SECONDS, slow):
                self._switch_to(wanted)
        except RegistryDownError:
            raise
        except Exception as error:  # A damaged file or a custom network may raise anything.
            self._unusable = wanted
            self._unusable_reason = f"Version {wanted.number} cannot be loaded: {_describe(error)}"
            # Downloading and loading it again may take a tenth of the time.
            now = time.monotonic()
            pause = max(_MIN_POLLS_BEFORE_RELOAD * POLL_SECONDS, 10 * (now - start))
            self._reload_at = now + min(pause, _MAX_SECONDS_BEFORE_RELOAD)
            self._discard(wanted)  # The copy would hide a repair in the registry.
            return self._unusable_reason
        return None

    def _switch_to(self, version: ModelVersion) -> None:
        loaded = LoadedVersion(self._registry.model_folder(version), str(version.number))
        self._replaced = weakref.ref(self.current) if self.current else None
        self.current = loaded
        self._unusable = None
        self._served = [*(old for old in self._served if not _is_same(old, version)), version]
        log.info(f"Serving version {version.number} of {self._registered_name}.")
        with suppress(OSError):  # These only keep the cache in order.
            write_json(self._record, asdict(version))
            if len(self._served) > _CACHED_VERSIONS:
                self._discard(self._served.pop(0))

    def _discard(self, version: ModelVersion) -> None:
        if not self._served or version.cache_key != self._served[-1].cache_key:
            discard_cache_entry(_folder_of(version))

    def _report(self, problem: str | None) -> None:
        # An outage's text may differ each time, so only its start and its end are logged.
        if problem and not self._problem:
            log.warning(f"{self.reference}: {problem}")
        elif self._problem and not problem:
            log.info(f"{self.reference} is up to date.")
        self._problem = problem


def _is_same(one: ModelVersion, other: ModelVersion) -> bool:
    """A model that was deleted and registered again uses the same numbers."""
    return (one.number, one.cache_key) == (other.number, other.cache_key)


def _folder_of(version: ModelVersion) -> Path:
    return cache_entry("models", version.cache_key)


def _describe(error: Exception) -> str:
    text = str(error) if isinstance(error, PixkilnError) else repr(error)
    return mask_passwords(text.partition("\n")[0])


@contextmanager
def served_models(
    references: Sequence[str], awaited: Sequence[str] = ()
) -> Iterator[dict[str, ServedModel]]:
    """The models by their names in the routes, once each is loaded or has a problem.

    `awaited` names further models, which need not be registered yet.
    """
    models = [_open(reference) for reference in references if reference not in awaited]
    models += [Follower(name, "champion", is_awaited=True) for name in awaited]
    followers = [model for model in models if isinstance(model, Follower)]
    uses = Counter(model.name for model in models)
    for follower in followers:
        if uses[follower.name] > 1:
            follower.name = follower.reference
    for name, count in Counter(model.name for model in models).items():
        if count > 1:
            raise InputError(f'Two models would be served as "{name}". Rename or leave out one.')

    stop = threading.Event()
    starts: list[Future[None]] = [Future() for _ in followers]
    try:
        for follower, started in zip(followers, starts, strict=True):
            # A registry that hangs must not hold up the exit.
            threading.Thread(target=follower.follow, args=(started, stop), daemon=True).start()
        for started in starts:
            started.result()
        yield {model.name: model for model in models}
    finally:
        stop.set()
        with loading:  # Python aborts if it exits while another thread is inside torch.
            pass


def _open(reference: str) -> ServedModel:
    """As in `predict`, a registered name wins over a folder of that name."""
    parsed = parse_reference(reference)
    if parsed and not (Path(reference).is_dir() and _is_unregistered(parsed[0])):
        return Follower(*parsed)
    model = resolve_model(reference)
    return ServedModel(local_path(reference).name, LoadedVersion(model.folder, model.version))


def _is_unregistered(name: str) -> bool:
    """During an outage the answer is no: the folder is often the model's dataset."""
    with suppress(PixkilnError):
        return Registry().find(name, "latest") is None
    return False

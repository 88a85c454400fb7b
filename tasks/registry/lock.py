"""One change of a model's champion at a time. MLflow's aliases have no compare-and-set.

The lock is in the registry, because that is all that its users are sure to share. A process sets a
tag of its own on the registered model, and holds the lock if it then sees no other's. Of two that
ask at once, at least one sees the other's tag, removes its own, and asks again.
"""

import logging
import random
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.tasks.registry.connection import (
    SHORT_TIMEOUT_SECONDS,
    create_if_missing,
    none_if_missing,
    with_retries,
)
from pixkiln.tasks.registry.version import LOCK_TAG_PREFIX
from pixkiln.tasks.runtime.home import fingerprint, lock

log = logging.getLogger(__name__)

_RENEWAL_SECONDS = 3
_POLL_SECONDS = 0.5
_POLLS_UNTIL_DEAD = 60
"""A tag that keeps its value for so many polls has lost its holder. Counting them needs no common
clock, and leaves out the time in which MLflow is down."""


@contextmanager
def promotion_lock(name: str, timeout_seconds: float) -> Iterator[None]:
    """This registers the model if it is new. `timeout_seconds` is for an outage of MLflow."""
    with lock(f"pixkiln-promote-{fingerprint(name)[:16]}"):
        tag = _LockTag(name, timeout_seconds)
        try:
            tag.acquire()
            with tag.renewing():
                yield
        finally:
            with suppress(PixkilnError):  # It then expires.
                tag.remove(tag.key)


class _LockTag:
    def __init__(self, name: str, timeout_seconds: float) -> None:
        self.key = f"{LOCK_TAG_PREFIX}{uuid.uuid4().hex}"
        self._name = name
        self._timeout_seconds = max(timeout_seconds, SHORT_TIMEOUT_SECONDS)

    def acquire(self) -> None:
        sightings: Counter[tuple[str, str]] = Counter()
        while True:
            others = self._others()
            if not others:
                self._write(self._timeout_seconds)
                if not self._others():
                    return
                self.remove(self.key)
            elif not sightings:
                log.info(f"Waiting for another run that is changing {self._name}.")
            sightings.update(others.items())
            for key, value in others.items():
                if sightings[key, value] > _POLLS_UNTIL_DEAD:
                    self.remove(key)
            time.sleep(_POLL_SECONDS * random.SystemRandom().uniform(0.5, 1.5))

    @contextmanager
    def renewing(self) -> Iterator[None]:
        is_done = threading.Event()

        def renew() -> None:
            while not is_done.wait(_RENEWAL_SECONDS):
                with suppress(PixkilnError):
                    self._write(timeout_seconds=0)

        thread = threading.Thread(target=renew, daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_done.set()
            thread.join()

    def remove(self, key: str) -> None:
        with_retries(
            lambda mlflow: none_if_missing(
                lambda: mlflow.delete_registered_model_tag(self._name, key)
            )
        )

    def _write(self, timeout_seconds: float) -> None:
        with_retries(
            lambda mlflow: mlflow.set_registered_model_tag(self._name, self.key, uuid.uuid4().hex),
            timeout_seconds,
        )

    def _others(self) -> dict[str, str]:
        def read(mlflow: Any) -> dict[str, str]:
            if not none_if_missing(lambda: mlflow.get_registered_model(self._name)):
                create_if_missing(lambda: mlflow.create_registered_model(self._name))
            return dict(mlflow.get_registered_model(self._name).tags)

        tags = with_retries(read, self._timeout_seconds)
        return {k: v for k, v in tags.items() if k.startswith(LOCK_TAG_PREFIX) and k != self.key}

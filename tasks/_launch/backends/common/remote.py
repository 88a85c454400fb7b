"""A job's folder on another machine: sending it, following its log, and bringing things back."""

import logging
import re
import shlex
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.model_zoo._job import (
    CHECKPOINT_FOLDER,
    JOB_FILE,
    MODEL_FOLDER,
    RESULT_FILE,
    START_FOLDER,
)
from pixkiln.tasks._config.targets.base import ShellTarget
from pixkiln.tasks._config.targets.kubernetes import KubernetesTarget
from pixkiln.tasks._launch.backends.common.scripts import path_word
from pixkiln.tasks._launch.backends.common.shell import MOST_OUTPUT_BYTES, Shell, UnreachableError
from pixkiln.tasks._launch.job_files import job_files
from pixkiln.tasks._launch.jobs import Job
from pixkiln.tasks._launch.launcher import Handle, ResourceRequest
from pixkiln.tasks._launch.results import (
    append_lines,
    bytes_read,
    newest_checkpoint,
    take_checkpoint,
    take_result,
)

log = logging.getLogger(__name__)
T = TypeVar("T")
_UNUSED_DAYS, _MOST_LOG_BYTES = 14, 2**30
# A hard link, so that pruning the store takes nothing from a job.
_LINK = 'link() { rm -f "$2"; ln ../../store/$1 "$2" 2>/dev/null || cp ../../store/$1 "$2"; }'
_NEWEST = f"ls {CHECKPOINT_FOLDER} 2>/dev/null | grep '^step-[0-9]*.pt$' | tail -n 1"


def remote_handle(
    target: ShellTarget | KubernetesTarget, job: Job, shape: ResourceRequest, script: str
) -> Handle:
    return {
        "job": str(job.folder),
        "log": str(job.log()),
        "attempt": job.record.attempts,
        "folder": target.folder,
        "name": f"{job.id}-{job.record.key[:8]}",
        "packages": list(shape.packages),
        "script": script,
    }


def with_retries(call: Callable[[], T], seconds: float) -> T:
    deadline, warned = time.monotonic() + seconds, False
    while True:
        try:
            return call()
        except UnreachableError as error:
            if time.monotonic() > deadline:
                raise UnreachableError(f"{error}. Gave up after {seconds:g} s.") from None
            if not warned:
                log.warning(f"{error}. Trying for up to {seconds:g} s.")
            warned = True
            time.sleep(2)


@dataclass(frozen=True)
class Sight:
    answer: str
    exit_code: int | None


class RemoteJob:
    """One attempt on one host. The first host has the checkpoints and the result."""

    def __init__(self, shell: Shell, handle: Handle, number: int = 0) -> None:
        self.shell, self._handle, self._is_first = shell, handle, number == 0
        self._local, self._log = Path(handle["job"]), Path(handle["log"])
        self._read = self._log.with_suffix(f".read-{number}")
        self._root, self._attempt = path_word(handle["folder"]), handle["attempt"]
        name = handle["name"] + (f"-{number}" if number else "")  # Hosts may share a home.
        self._folder = f"{self._root}/jobs/{shlex.quote(name)}"
        self._copier: threading.Thread | None = None

    def run(self, script: str, send: bytes | Path = b"", into: Path | None = None) -> bytes:
        return self.shell.run(
            f"mkdir -p {self._folder} && cd {self._folder} && {{ {script}\n}}", send, into
        )

    def _put(self, name: str, content: bytes | Path) -> None:
        size = len(content) if isinstance(content, bytes) else content.stat().st_size
        self.run(
            f'draft=$(mktemp {name}.XXXXXX) && cat >"$draft" && [ $(wc -c <"$draft") = {size} ] '
            f'&& mv "$draft" {name} || {{ rm -f "$draft"; exit 1; }}',
            content,
        )

    def send(self) -> None:
        """What the host's store already has is not sent again."""
        items, job_text = job_files(self._local)
        stored = self.run(
            f"rm -f wanted-* {RESULT_FILE}; mkdir -p ../../store "
            f"{START_FOLDER} {CHECKPOINT_FOLDER} "
            f"&& (cd ../../store && touch -c {' '.join(item.digest for item in items)} "
            f"&& find . -type f -mtime +{_UNUSED_DAYS} -delete; ls) && {_NEWEST}"
        ).split()
        missing = {item.digest: item for item in items if item.digest.encode() not in stored}
        if missing:
            megabytes = sum(item.size for item in missing.values()) / 1e6
            log.info(f"Sending {len(missing)} file(s), {megabytes:,.1f} MB, to {self.shell.name}.")
        for item in missing.values():
            self._put(f"../../store/{item.digest}", item.path)
        ours = newest_checkpoint(self._local)
        theirs = next((name.decode() for name in stored if name.startswith(b"step-")), "")
        if self._is_first and ours and ours.name > theirs:
            self._put(f"{CHECKPOINT_FOLDER}/{ours.name}", ours)
        self._put(JOB_FILE, job_text.encode())
        self._put(f"run-{self._attempt}.sh", self._handle["script"].encode())
        links = [f"link {item.digest} {shlex.quote(item.name)}" for item in items]
        self.run(" && ".join([_LINK, *links, f"touch wanted-{self._attempt}"]))

    def look(self, question: str) -> Sight:
        """Ask `question`, which prints one line, and then add the host's new lines to the log."""
        offset = bytes_read(self._read)
        reply = self.run(
            f'touch -c wanted-{self._attempt}; echo "$({question})"; '
            f'echo "$(cat exit-{self._attempt} 2>/dev/null)"; echo "$({_NEWEST})"; '
            f"tail -c +{offset + 1} attempt-{self._attempt}.log 2>/dev/null "
            f"| head -c {MOST_OUTPUT_BYTES // 2}"
        )
        if not (parts := re.fullmatch(rb"(.*)\n(\d{0,3})\n(.*)\n((?s:.*))", reply)):
            raise PixkilnError(f"{self.shell.name} gave an answer that makes no sense.")
        if offset > _MOST_LOG_BYTES:
            raise PixkilnError(f"The log on {self.shell.name} is over {_MOST_LOG_BYTES:,} bytes.")
        answer, code, checkpoint, text = parts.groups()
        append_lines(self._log, self._read, offset, text)
        idle = not (self._copier and self._copier.is_alive())
        if self._is_first and idle:  # So that the loss of the host costs one checkpoint at most.
            self._copier = threading.Thread(target=self._copy, args=[checkpoint], daemon=True)
            self._copier.start()
        return Sight(answer.decode(errors="replace"), int(code) if code else None)

    def unwant(self) -> None:
        self.run(f"rm -f wanted-{self._attempt}")

    def _copy(self, checkpoint: bytes) -> None:
        name = checkpoint.decode(errors="replace")
        with suppress(PixkilnError, OSError):  # The host keeps it.
            take_checkpoint(
                self._local, name, lambda to: self.run(f"cat {CHECKPOINT_FOLDER}/{name}", into=to)
            )

    def collect(self) -> bool:
        """Returns whether the job's result is here."""
        if self._copier:
            self._copier.join()
        if (self._local / RESULT_FILE).exists():
            return True
        if not (result := self.run(f"cat {RESULT_FILE} 2>/dev/null; true")):
            self._copy(self.run(_NEWEST).strip())
            return False
        has_model = bool(self.run(f"ls {MODEL_FOLDER} 2>/dev/null; true"))
        take_result(
            self._local, result, has_model, lambda name, to: self.run(f"cat {name}", into=to)
        )
        return True

    def remove(self) -> None:
        with suppress(PixkilnError):
            self.shell.run(f"rm -rf {self._folder}")

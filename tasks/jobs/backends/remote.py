"""A job's folder on another machine: sending its files, following its log, and fetching results.

The target's folder holds `store/`, with files that are named by their digests, and `jobs/NAME/`.
Besides links to the store, a job's folder has these files for attempt N:

- `run-N.sh` starts the attempt on one node.
- `wanted-N` is the flow's heartbeat. Each poll touches it, and removing it stops the ranks.
- `attempt-N.log` is the ranks' output.
- `exit-N` holds the exit code, once the script has ended.
"""

import logging
import re
import shlex
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.model_zoo.job import (
    CHECKPOINT_FOLDER,
    EPOCHS_FOLDER,
    JOB_FILE,
    RESULT_FILE,
    START_FOLDER,
)
from pixkiln.tasks.config.targets.base import ShellTarget
from pixkiln.tasks.config.targets.kubernetes import KubernetesTarget
from pixkiln.tasks.jobs import results
from pixkiln.tasks.jobs.backends.scripts import quote_path
from pixkiln.tasks.jobs.backends.shell import MAX_OUTPUT_BYTES, Input, Shell, UnreachableError
from pixkiln.tasks.jobs.job_files import JobFile, file_chunks, job_files
from pixkiln.tasks.jobs.jobs import Job
from pixkiln.tasks.jobs.launcher import Handle, ResourceRequest
from pixkiln.tasks.runtime.retries import retry

log = logging.getLogger(__name__)
T = TypeVar("T")

_RETRY_SECONDS = 2
_STORED_NAME = "[0-9a-f]" * 32 + "*"
"""A digest, or the draft of its upload. The user may have other files in a folder named store."""
_STORE_RETENTION_DAYS = 14
_MAX_LOG_BYTES = 2**30
# This makes a hard link, so that pruning the store does not remove a file from a job.
_DEFINE_LINK = (
    'link() { rm -f "$2"; ln ../../store/$1 "$2" 2>/dev/null || cp ../../store/$1 "$2"; }'
)
_NEWEST_CHECKPOINT = f"ls {CHECKPOINT_FOLDER} 2>/dev/null | grep '^step-[0-9]*.pt$' | tail -n 1"
# One line each for the state, the exit code and the newest checkpoint, and then the log's new text.
_POLL_REPLY = re.compile(rb"(.*)\n(\d{0,3})\n(.*)\n((?s:.*))")


def remote_handle(
    target: ShellTarget | KubernetesTarget, job: Job, resources: ResourceRequest, script: str
) -> Handle:
    """The keys that the handles of all remote back ends have."""
    return remote_location(target, job) | {"packages": list(resources.packages), "script": script}


def remote_location(target: ShellTarget | KubernetesTarget, job: Job) -> Handle:
    """The keys of a handle that say where the job's files are."""
    return {
        "job": str(job.folder),
        "log": str(job.log()),
        "attempt": job.record.attempts,
        "folder": target.folder,
        "name": f"{job.id}-{job.record.key[:8]}",
    }


def with_retries(call: Callable[[], T], seconds: float) -> T:
    """Repeat the call for up to `seconds`, as long as it raises UnreachableError."""
    try:
        return retry(
            call,
            lambda error: isinstance(error, UnreachableError),
            seconds=seconds + _RETRY_SECONDS,  # The last attempt comes when the time is up.
            pause=lambda failures, error: _RETRY_SECONDS,
            warn=lambda error: log.warning(f"{error}. Trying for up to {seconds:g} s."),
        )
    except UnreachableError as error:
        raise UnreachableError(f"{error}. Gave up after {seconds:g} s.") from None


@dataclass(frozen=True)
class PollReply:
    state: str
    """The line that the back end's state command printed."""
    exit_code: int | None


class RemoteJob:
    """One attempt on one host. Only node 0 has the checkpoints and the result."""

    def __init__(self, shell: Shell, handle: Handle, node: int = 0) -> None:
        self._shell = shell
        self._handle = handle
        self._attempt = handle["attempt"]
        self._is_first_node = node == 0
        self._local_folder = Path(handle["job"])
        self._log = Path(handle["log"])
        self._offset_file = self._log.with_suffix(f".read-{node}")
        # Hosts may share a disk, so each node gets a folder of its own.
        name = handle["name"] if node == 0 else f"{handle['name']}-{node}"
        self._remote_folder = f"{quote_path(handle['folder'])}/jobs/{shlex.quote(name)}"
        self._checkpoint_download: threading.Thread | None = None

    def run(self, script: str, stdin: Input = b"") -> bytes:
        """Run a script in the job's folder on the host."""
        folder = self._remote_folder
        return self._shell.run(f"mkdir -p {folder} && cd {folder} && {{ {script}\n}}", stdin)

    def _read(self, script: str, output_file: Path | None = None) -> bytes:
        """Unlike `run`, this cannot bring back a folder that was removed during a download."""
        return self._shell.run(f"cd {self._remote_folder} && {{ {script}\n}}", b"", output_file)

    def send(self) -> None:
        """Send the job's files, except those that the host's store already has."""
        files, job_json = job_files(self._local_folder)
        remote_names = self._prepare_folders(files)
        missing = {file.digest: file for file in files if file.digest.encode() not in remote_names}
        if missing:
            megabytes = sum(file.size for file in missing.values()) / 1e6
            log.info(f"Sending {len(missing)} file(s), {megabytes:,.1f} MB, to {self._shell.name}.")
        for file in missing.values():
            self._upload(f"../../store/{file.digest}", file.chunks(), file.size)
        if self._is_first_node:
            self._send_checkpoint_if_newer(remote_names)
        texts = {JOB_FILE: job_json, f"run-{self._attempt}.sh": self._handle["script"]}
        for name, text in texts.items():
            self._upload(name, text.encode(), len(text.encode()))
        links = [f"link {file.digest} {shlex.quote(file.name)}" for file in files]
        self.run(" && ".join([_DEFINE_LINK, *links, f"touch wanted-{self._attempt}"]))

    def _prepare_folders(self, files: list[JobFile]) -> list[bytes]:
        """Stop earlier attempts, and prune the store of old files that this job does not need.

        Returns the names of the files in the store, and of the host's newest checkpoint.
        """
        digests = " ".join(file.digest for file in files)
        return self.run(
            f"rm -f wanted-* pack-* {START_FOLDER}/* {RESULT_FILE}; "
            f"mkdir -p ../../store {START_FOLDER} {CHECKPOINT_FOLDER} "
            f"&& (cd ../../store && touch -c {digests} "
            f"&& find . -maxdepth 1 -type f -name '{_STORED_NAME}' "
            f"-mtime +{_STORE_RETENTION_DAYS} -delete; ls) "
            f"&& {_NEWEST_CHECKPOINT}"
        ).split()

    def _send_checkpoint_if_newer(self, remote_names: list[bytes]) -> None:
        local = results.newest_checkpoint(self._local_folder)
        remote = next((name.decode() for name in remote_names if name.startswith(b"step-")), "")
        if local and local.name > remote:
            name = f"{CHECKPOINT_FOLDER}/{local.name}"
            self._upload(name, file_chunks(local), local.stat().st_size)

    def _upload(self, name: str, content: Input, size: int) -> None:
        """The file gets its name only if all of its bytes have arrived."""
        self.run(
            f'draft=$(mktemp {name}.XXXXXX) && cat >"$draft" && [ $(wc -c <"$draft") = {size} ] '
            f'&& mv "$draft" {name} || {{ rm -f "$draft"; exit 1; }}',
            content,
        )

    def _download(self, name: str, destination: Path) -> None:
        self._read(f"cat {name}", destination)

    def poll(self, state_command: str) -> PollReply:
        """Run `state_command`, which prints one line. Then add the host's new lines to the log."""
        offset = results.read_log_offset(self._offset_file)
        reply = self.run(
            f'touch -c wanted-{self._attempt}; echo "$({state_command})"; '
            f'echo "$(cat exit-{self._attempt} 2>/dev/null)"; echo "$({_NEWEST_CHECKPOINT})"; '
            f"tail -c +{offset + 1} attempt-{self._attempt}.log 2>/dev/null "
            f"| head -c {MAX_OUTPUT_BYTES // 2}"
        )
        match = _POLL_REPLY.fullmatch(reply)
        if not match:
            raise PixkilnError(f"{self._shell.name} sent a status reply that cannot be parsed.")
        if offset > _MAX_LOG_BYTES:
            raise PixkilnError(f"The log on {self._shell.name} is over {_MAX_LOG_BYTES:,} bytes.")
        state, exit_code, checkpoint_name, new_text = match.groups()
        results.append_lines(self._log, self._offset_file, offset, new_text)
        if self._is_first_node:
            self._fetch_checkpoint_in_background(checkpoint_name)
        return PollReply(state.decode(errors="replace"), int(exit_code) if exit_code else None)

    def _fetch_checkpoint_in_background(self, name: bytes) -> None:
        """Copy checkpoints while the job runs, so that losing the host loses at most one."""
        if self._checkpoint_download and self._checkpoint_download.is_alive():
            return
        self._checkpoint_download = threading.Thread(
            target=self._fetch_checkpoint, args=[name], daemon=True
        )
        self._checkpoint_download.start()

    def _fetch_checkpoint(self, encoded_name: bytes) -> None:
        name = encoded_name.decode(errors="replace")
        download = partial(self._download, f"{CHECKPOINT_FOLDER}/{name}")
        with suppress(PixkilnError, OSError):  # If this fails, the host still has the checkpoint.
            if results.fetch_checkpoint(self._local_folder, name, download):
                self._fetch_kept_checkpoints()

    def _fetch_kept_checkpoints(self) -> None:
        listing = self._read(f"ls {EPOCHS_FOLDER} 2>/dev/null; true").decode(errors="replace")
        results.fetch_kept_checkpoints(
            self._local_folder,
            set(listing.split()),
            lambda name, path: self._download(f"{EPOCHS_FOLDER}/{name}", path),
        )

    def request_stop(self) -> None:
        self.run(f"rm -f wanted-{self._attempt}")

    def collect(self) -> bool:
        """Fetch the result, or else the newest checkpoint. Returns whether there is a result."""
        if self._checkpoint_download:
            self._checkpoint_download.join()
        if (self._local_folder / RESULT_FILE).exists():
            return True
        result = self.run(f"cat {RESULT_FILE} 2>/dev/null; true")
        if not result:
            self._fetch_checkpoint(self.run(_NEWEST_CHECKPOINT).strip())
            self._fetch_kept_checkpoints()
            return False
        self._fetch_kept_checkpoints()
        names = self.run("ls").decode(errors="replace").splitlines()
        results.fetch_result(self._local_folder, result, names, self._download)
        return True

    def remove(self) -> None:
        """Remove the job's folder from the host. The store stays."""
        self._shell.run(f"rm -rf {self._remote_folder}")

"""A Kubernetes pod's main program: it downloads the job, runs its script, and uploads the results.

The flow has no shell on a pod, so every file is transferred by URL. Each URL is for one file, so
the first node uploads a checkpoint, or the result with the model, as one zip file.

A URL is presigned, or is a `file:` URL on a shared volume.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import zipfile
from collections.abc import Callable
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib import request
from urllib.parse import urlsplit

from ..atomic import atomic_file
from ..events import emit
from ..job import CHECKPOINT_FOLDER, EPOCHS_FOLDER, MODEL_FOLDER, OPTIONAL_OUTPUTS, RESULT_FILE
from ..stopping import STOPPED_STATUS

TRANSFER_ERRORS = (OSError, HTTPException)
_MAX_ATTEMPTS = 5
_TIMEOUT_SECONDS = 30

SCRATCH = "/mnt/pixkiln-scratch"
CODE_VARIABLE = "PIXKILN_CODE"
"""Holds the URL of the zipped code."""
LINKS_VARIABLE = "PIXKILN_LINKS"
"""Holds the URL of a JSON file that lists all the other URLs."""
SCRIPT_FILE = "run.sh"
STOP = b"stop"
"""The flow writes this in place of its heartbeat to stop the pods."""
_LOG_BYTES_PER_SECOND = 100_000
_MAX_LOG_INTERVAL_SECONDS = 30


def read_url(url: str) -> bytes:
    """Read a small file, without retries."""
    with request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
        return bytes(response.read())


def download(url: str, path: Path) -> None:
    """Download with retries. A file on a shared volume is linked to, and not copied."""
    _with_retries(lambda: _download_once(url, path))


def upload(url: str, path: Path) -> None:
    """Upload with retries."""
    _with_retries(lambda: _upload_once(url, path))


def _with_retries(transfer: Callable[[], None]) -> None:
    for pause_seconds in range(_MAX_ATTEMPTS - 1):
        with suppress(*TRANSFER_ERRORS):
            transfer()
            return
        time.sleep(pause_seconds)
    transfer()


def _local_path(url: str) -> Path | None:
    if not url.startswith("file:"):
        return None
    return Path(request.url2pathname(urlsplit(url).path))


def _download_once(url: str, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    source = _local_path(url)
    if source is not None:
        path.symlink_to(source.resolve(strict=True))
        return
    with request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response, path.open("wb") as file:
        shutil.copyfileobj(response, file, 2**20)
        if response.length:  # The number of promised bytes that did not arrive.
            raise HTTPException("the download was cut short")


def _upload_once(url: str, path: Path) -> None:
    destination = _local_path(url)
    if destination is not None:
        with atomic_file(destination) as temporary:
            shutil.copyfile(path, temporary)
        return
    headers = {"Content-Length": str(path.stat().st_size), "Content-Type": "binary/octet-stream"}
    with path.open("rb") as file:
        put = request.Request(url, file, headers, method="PUT")
        request.urlopen(put, timeout=_TIMEOUT_SECONDS).close()


class Pod:
    def __init__(self, urls: dict[str, Any], node: int, scratch: Path) -> None:
        self._urls = urls
        self._node = node
        self._scratch = scratch
        self._job_folder = scratch / "job"
        self._log_file = scratch / "log"
        self._heartbeat_file = self._job_folder / f"wanted-{urls['attempt']}"
        self._finished = threading.Event()
        self._is_stopping = False
        self._last_uploaded_name = ""

    def run(self) -> int:
        """Return the pod's exit status."""
        self._job_folder.mkdir()
        self._heartbeat_file.touch()
        signal.signal(signal.SIGTERM, self._stop)
        with self._log_file.open("ab") as log:
            emit("began", log.fileno(), node=self._node)
            threading.Thread(target=self._relay_heartbeats, daemon=True).start()
            log_uploader = threading.Thread(target=self._upload_log_repeatedly, daemon=True)
            log_uploader.start()
            try:
                return self._train(log.fileno())
            finally:
                self._finished.set()
                log_uploader.join()

    def _train(self, log_descriptor: int) -> int:
        files = self._urls["files"]
        if self._node == 0:
            files = files | self._urls["first_only"]
        for name, url in files.items():
            if self._is_stopping:
                return STOPPED_STATUS
            download(url, self._job_folder / name)
            emit("fetched", log_descriptor)

        script = self._start_script(log_descriptor)
        while script.poll() is None:
            with suppress(*TRANSFER_ERRORS):  # The next iteration tries again.
                self._upload_outputs()
                self._upload_kept_checkpoints()
            time.sleep(0.25)
        self._upload_outputs()
        self._upload_kept_checkpoints()
        if self._is_stopping and script.returncode != 0:
            return STOPPED_STATUS
        return script.returncode

    def _start_script(self, log_descriptor: int) -> "subprocess.Popen[bytes]":
        environment = dict(os.environ)
        environment.pop(CODE_VARIABLE, None)
        environment.pop(LINKS_VARIABLE, None)
        return subprocess.Popen(
            ["bash", self._job_folder / SCRIPT_FILE, self._job_folder, str(self._node)],
            env=environment,
            stdout=log_descriptor,
            stderr=log_descriptor,
        )

    def _stop(self, *_: object) -> None:
        self._is_stopping = True
        self._heartbeat_file.unlink(missing_ok=True)

    def _relay_heartbeats(self) -> None:
        """Pass the flow's heartbeats on to the node's watchdog."""
        last_heartbeat = b""
        while not self._is_stopping:
            with suppress(*TRANSFER_ERRORS):
                heartbeat = read_url(self._urls["wanted"])
                if heartbeat == STOP:
                    self._stop()
                elif heartbeat != last_heartbeat:
                    os.utime(self._heartbeat_file)
                last_heartbeat = heartbeat
            time.sleep(1)

    def _upload_log_repeatedly(self) -> None:
        """Each upload is the whole log, so they become less frequent as it grows."""
        snapshot = self._scratch / "log-copy"
        log_size = 0
        is_finished = False
        while not is_finished:
            interval_seconds = max(1, log_size / _LOG_BYTES_PER_SECOND)
            is_finished = self._finished.wait(min(_MAX_LOG_INTERVAL_SECONDS, interval_seconds))
            content = self._log_file.read_bytes()
            sys.stdout.buffer.write(content[log_size:])  # For `kubectl logs`.
            sys.stdout.flush()
            log_size = len(content)
            snapshot.write_bytes(content)
            with suppress(*TRANSFER_ERRORS):
                upload(self._urls["logs"][self._node], snapshot)

    def _upload_kept_checkpoints(self) -> None:
        for path in sorted(self._job_folder.glob(f"{EPOCHS_FOLDER}/epoch-*.pt")):
            upload(self._urls["epochs"][path.name], path)
            path.unlink()  # Kubernetes evicts a pod that fills its node's disk.

    def _upload_outputs(self) -> None:
        """On the first node, upload the result or else the newest checkpoint, if it is new."""
        if self._node != 0:
            return
        folder = self._job_folder
        if (folder / RESULT_FILE).exists():
            files = [folder / RESULT_FILE, *folder.glob(f"{MODEL_FOLDER}/*")]
            files += [folder / name for name in OPTIONAL_OUTPUTS if (folder / name).exists()]
        else:
            files = sorted(folder.glob(f"{CHECKPOINT_FOLDER}/step-*.pt"))[-1:]
        if not files or files[0].name == self._last_uploaded_name:
            return
        archive_path = self._scratch / "parcel.zip"
        with zipfile.ZipFile(archive_path, "w") as archive:
            for file in files:
                archive.write(file, file.relative_to(folder))
        upload(self._urls["parcel"], archive_path)
        self._last_uploaded_name = files[0].name


def main() -> int:
    urls = json.loads(read_url(os.environ[LINKS_VARIABLE]))
    # An indexed Job sets the first variable. A PyTorchJob, which `runai` makes, sets the second.
    node = os.environ.get("JOB_COMPLETION_INDEX") or os.environ.get("PET_NODE_RANK") or 0
    return Pod(urls, int(node), Path(SCRATCH)).run()


if __name__ == "__main__":
    sys.exit(main())

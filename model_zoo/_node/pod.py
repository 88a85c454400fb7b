"""A Kubernetes pod's main program: it fetches the job, runs its script, and sends back the rest.

No shell reaches a pod, so all goes by links: presigned ones, or files on a shared volume. Each
link is for one file, so the first node sends a checkpoint, or the result, as one zip.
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

from .._atomic import atomic_file
from .._events import emit
from .._job import CHECKPOINT_FOLDER, MODEL_FOLDER, RESULT_FILE
from .._trainer.stopping import STOPPED_STATUS

SCRATCH = "/mnt/pixkiln-scratch"
CODE_VARIABLE, LINKS_VARIABLE, SCRIPT_FILE, STOP = (
    "PIXKILN_CODE",
    "PIXKILN_LINKS",
    "run.sh",
    b"stop",
)
_LOG_BYTES_PER_SECOND, _TRIES, _ANSWER_SECONDS = 100_000, 5, 30
_FAULTS = (OSError, HTTPException)


def _file(link: str) -> Path | None:
    return Path(request.url2pathname(urlsplit(link).path)) if link.startswith("file:") else None


def _read(link: str) -> bytes:
    with request.urlopen(link, timeout=_ANSWER_SECONDS) as reply:
        return bytes(reply.read())


def _get(link: str, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    if source := _file(link):
        path.symlink_to(source.resolve(strict=True))
        return
    with request.urlopen(link, timeout=_ANSWER_SECONDS) as reply, path.open("wb") as file:
        shutil.copyfileobj(reply, file, 2**20)
        if reply.length:
            raise HTTPException("the download was cut short")


def _put(link: str, path: Path) -> None:
    if target := _file(link):
        with atomic_file(target) as draft:
            shutil.copyfile(path, draft)
        return
    headers = {"Content-Length": str(path.stat().st_size), "Content-Type": "binary/octet-stream"}
    with path.open("rb") as file:
        sending = request.Request(link, file, headers, method="PUT")
        request.urlopen(sending, timeout=_ANSWER_SECONDS).close()


def _insist(transfer: Callable[[str, Path], None], link: str, path: Path) -> None:
    for pause in range(_TRIES - 1):
        with suppress(*_FAULTS):
            transfer(link, path)
            return
        time.sleep(pause)
    transfer(link, path)


class Pod:
    def __init__(self, links: dict[str, Any], node: int, scratch: Path) -> None:
        self._links, self._node, self._scratch = links, node, scratch
        self._folder, self._log = scratch / "job", scratch / "log"
        self._wanted = self._folder / f"wanted-{links['attempt']}"
        self._over, self._stopping, self._sent = threading.Event(), False, ""

    def run(self) -> int:
        self._folder.mkdir()
        self._wanted.touch()
        signal.signal(signal.SIGTERM, self._stop)
        with self._log.open("ab") as output:
            emit("began", output.fileno(), node=self._node)
            helpers = [
                threading.Thread(target=job, daemon=True) for job in (self._listen, self._tell)
            ]
            for helper in helpers:
                helper.start()
            try:
                status = self._train(output.fileno())
            finally:
                self._over.set()
                helpers[1].join()
        return status

    def _train(self, output: int) -> int:
        files = self._links["files"] | (self._links["first_only"] if self._node == 0 else {})
        for name, link in files.items():
            if self._stopping:
                return STOPPED_STATUS
            _insist(_get, link, self._folder / name)
            emit("fetched", output)
        script = subprocess.Popen(
            ["bash", self._folder / SCRIPT_FILE, self._folder, str(self._node)],
            env={k: v for k, v in os.environ.items() if k not in (CODE_VARIABLE, LINKS_VARIABLE)},
            stdout=output,
            stderr=output,
        )
        while script.poll() is None:
            with suppress(*_FAULTS):  # The next round tries again.
                self._send_parcel()
            time.sleep(0.25)
        self._send_parcel()
        return STOPPED_STATUS if self._stopping and script.returncode else script.returncode

    def _stop(self, *_: object) -> None:
        self._stopping = True
        self._wanted.unlink(missing_ok=True)

    def _listen(self) -> None:
        """Pass the flow's signs of life on to the node's leash."""
        last = b""
        while not self._stopping:
            with suppress(*_FAULTS):
                if (sign := _read(self._links["wanted"])) == STOP:
                    self._stop()
                elif sign != last:
                    os.utime(self._wanted)
                last = sign
            time.sleep(1)

    def _tell(self) -> None:
        """The log goes whole, so less often as it grows. `kubectl logs` shows it too."""
        shown, last = 0, False
        while not last:
            last = self._over.wait(min(30, max(1, shown / _LOG_BYTES_PER_SECOND)))
            text = self._log.read_bytes()
            sys.stdout.buffer.write(text[shown:])
            sys.stdout.flush()
            shown, copy = len(text), self._scratch / "log-copy"
            copy.write_bytes(text)
            with suppress(*_FAULTS):
                _insist(_put, self._links["logs"][self._node], copy)

    def _send_parcel(self) -> None:
        folder, parcel = self._folder, self._scratch / "parcel.zip"
        if (folder / RESULT_FILE).exists():
            files = [folder / RESULT_FILE, *folder.glob(f"{MODEL_FOLDER}/*")]
        else:
            files = sorted(folder.glob(f"{CHECKPOINT_FOLDER}/step-*.pt"))[-1:]
        if self._node == 0 and files and files[0].name != self._sent:
            with zipfile.ZipFile(parcel, "w") as archive:
                for file in files:
                    archive.write(file, file.relative_to(folder))
            _insist(_put, self._links["parcel"], parcel)
            self._sent = files[0].name


if __name__ == "__main__":
    # The second is how a PyTorchJob, which `runai` would make, numbers its pods.
    index = os.environ.get("JOB_COMPLETION_INDEX") or os.environ.get("PET_NODE_RANK") or 0
    sys.exit(Pod(json.loads(_read(os.environ[LINKS_VARIABLE])), int(index), Path(SCRATCH)).run())

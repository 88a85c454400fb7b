"""The worker's side of the bucket or volume through which a job's files travel."""

import json
import shutil
import tempfile
import time
import zipfile
from pathlib import Path

from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.model_zoo._job import CHECKPOINT_FOLDER, JOB_FILE, MODEL_FOLDER, RESULT_FILE
from pixkiln.model_zoo._node import pod
from pixkiln.tasks._launch import results
from pixkiln.tasks._launch.backends.kubernetes.manifests import SHARED_PATH
from pixkiln.tasks._launch.command import CODE_FILE
from pixkiln.tasks._launch.job_files import job_files
from pixkiln.tasks._launch.launcher import Handle
from pixkiln.tasks._storage import store
from pixkiln.tasks._storage.paths import is_s3
from pixkiln.tasks._storage.store import describe_file


class StagingArea:
    def __init__(self, handle: Handle, s3_endpoint: str | None) -> None:
        self._handle, self._endpoint = handle, s3_endpoint
        self._root, self._local = handle["folder"].rstrip("/"), Path(handle["job"])
        self._folder = f"{self._root}/jobs/{handle['name']}-{handle['attempt']}"
        self._logs = [f"{self._folder}/log-{node}" for node in range(handle["nodes"])]
        self._wanted, self._parcel = f"{self._folder}/wanted", f"{self._folder}/parcel.zip"

    def _link(self, location: str, *, put: bool = False) -> str:
        if not is_s3(location):
            return Path(SHARED_PATH + location.removeprefix(self._root)).as_uri()
        from pixkiln.tasks._storage.s3 import presign

        return presign(location, put=put, endpoint=self._endpoint)

    def _store(self, name: str, text: str) -> str:
        store.write(location := f"{self._folder}/{name}", text.encode())
        return self._link(location)

    def send(self) -> dict[str, str]:
        """Returns the pods' variables. What the store already has is not sent again."""
        (items, job_text), files, first_only = job_files(self._local), {}, {}
        for item in items:
            if not describe_file(location := f"{self._root}/store/{item.digest}", "").stamp:
                store.copy(str(item.path), location)
            files[item.name] = self._link(location)
        files[JOB_FILE] = self._store(JOB_FILE, job_text)
        files[pod.SCRIPT_FILE] = self._store(pod.SCRIPT_FILE, self._handle["script"])
        if newest := results.newest_checkpoint(self._local):
            store.copy(str(newest), location := f"{self._folder}/{newest.name}")
            first_only[f"{CHECKPOINT_FOLDER}/{newest.name}"] = self._link(location)
        self.want()
        links = {
            "attempt": self._handle["attempt"],
            "files": files,
            "first_only": first_only,
            "wanted": self._link(self._wanted),
            "logs": [self._link(log, put=True) for log in self._logs],
            "parcel": self._link(self._parcel, put=True),
        }
        listed = self._store("links.json", json.dumps(links))
        return {pod.CODE_VARIABLE: files[CODE_FILE], pod.LINKS_VARIABLE: listed}

    def want(self) -> None:
        store.write(self._wanted, str(time.time()).encode())

    def unwant(self) -> None:
        store.write(self._wanted, pod.STOP)

    def read_logs(self) -> None:
        log = Path(self._handle["log"])
        for node, location in enumerate(self._logs):
            offset = results.bytes_read(mark := log.with_suffix(f".read-{node}"))
            if describe_file(location, "").size > offset:
                results.append_lines(log, mark, offset, (store.read(location) or b"")[offset:])

    def collect(self) -> None:
        """Afterwards, nothing of the attempt is left but the store."""
        if describe_file(self._parcel, "").stamp:
            with tempfile.TemporaryDirectory(dir=self._local) as scratch:
                store.copy(self._parcel, path := f"{scratch}/parcel.zip")
                try:
                    with zipfile.ZipFile(path) as parcel:
                        self._unpack(parcel)
                except (zipfile.BadZipFile, KeyError) as error:
                    raise PixkilnError(f"{self._parcel} is damaged ({error}).") from None
        if is_s3(self._folder):
            store.remove(self._folder, store.names_in(self._folder))
        else:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _unpack(self, parcel: zipfile.ZipFile) -> None:
        def fetch(name: str, path: Path) -> None:
            with parcel.open(name) as source, path.open("wb") as file:
                shutil.copyfileobj(source, file)

        first, *others = parcel.namelist()
        if first == RESULT_FILE:
            has_model = any(name.startswith(MODEL_FOLDER) for name in others)
            results.take_result(self._local, parcel.read(first), has_model, fetch)
        else:
            results.take_checkpoint(self._local, Path(first).name, lambda to: fetch(first, to))

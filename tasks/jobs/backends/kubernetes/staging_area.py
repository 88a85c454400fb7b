"""The staging area: the bucket or volume through which the worker and the pods exchange files.

This is the worker's side. The pods' side is `model_zoo/node/pod.py`. The layout is:

    store/DIGEST        job files, named by their content and kept for later jobs
    jobs/NAME-ATTEMPT/
        links.json      a link to everything that the pods read or write
        job.json, run.sh, and the checkpoint to resume from
        wanted          the worker's heartbeat, or its request to stop
        log-NODE        each pod's log
        epoch-N.pt      each checkpoint that the job keeps
        parcel.zip      the first pod's output: the result and the model, or the newest checkpoint
"""

import json
import shutil
import tempfile
import time
import zipfile
from pathlib import Path

from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.model_zoo.job import CHECKPOINT_FOLDER, JOB_FILE, RESULT_FILE, JobSpec
from pixkiln.model_zoo.node import pod
from pixkiln.tasks.jobs import results
from pixkiln.tasks.jobs.backends.kubernetes.manifests import SHARED_PATH
from pixkiln.tasks.jobs.job_files import job_files
from pixkiln.tasks.jobs.launcher import CODE_FILE, Handle
from pixkiln.tasks.storage import store
from pixkiln.tasks.storage.base import is_s3
from pixkiln.tasks.storage.store import describe_file


class StagingArea:
    """The files of one attempt. `s3_endpoint` is the store's address as the pods see it."""

    def __init__(self, handle: Handle, s3_endpoint: str | None) -> None:
        self._handle = handle
        self._s3_endpoint = s3_endpoint
        self._job_folder = Path(handle["job"])
        self._root = handle["folder"].rstrip("/")
        self._attempt_folder = f"{self._root}/jobs/{handle['name']}-{handle['attempt']}"
        self._logs = [f"{self._attempt_folder}/log-{node}" for node in range(handle["nodes"])]
        self._heartbeat = f"{self._attempt_folder}/wanted"
        self._output_archive = f"{self._attempt_folder}/parcel.zip"

    def upload_job_files(self) -> dict[str, str]:
        """Upload all that the pods need, and return the environment variables that lead to it."""
        file_links = self._upload_for_all_pods()
        checkpoint_links = self._upload_checkpoint()
        self.send_heartbeat()
        links = {
            "attempt": self._handle["attempt"],
            "files": file_links,
            "first_only": checkpoint_links,
            "wanted": self._link(self._heartbeat),
            "logs": [self._link(log, writable=True) for log in self._logs],
            "parcel": self._link(self._output_archive, writable=True),
            "epochs": {
                name: self._link(f"{self._attempt_folder}/{name}", writable=True)
                for name in JobSpec.read(self._job_folder).kept_checkpoint_names
            },
        }
        return {
            pod.CODE_VARIABLE: file_links[CODE_FILE],
            pod.LINKS_VARIABLE: self._upload_text("links.json", json.dumps(links)),
        }

    def _upload_for_all_pods(self) -> dict[str, str]:
        """Returns a link for each file's name. A file that the store has is not uploaded again."""
        files, job_json = job_files(self._job_folder)
        links = {}
        for file in files:
            location = f"{self._root}/store/{file.digest}"
            if not _exists(location):
                with store.writing(location) as draft, draft.open("wb") as content:
                    content.writelines(file.chunks())
            links[file.name] = self._link(location)
        links[JOB_FILE] = self._upload_text(JOB_FILE, job_json)
        links[pod.SCRIPT_FILE] = self._upload_text(pod.SCRIPT_FILE, self._handle["script"])
        return links

    def _upload_checkpoint(self) -> dict[str, str]:
        """Upload the newest checkpoint, if there is one. Only the first pod downloads it."""
        checkpoint = results.newest_checkpoint(self._job_folder)
        if checkpoint is None:
            return {}
        location = f"{self._attempt_folder}/{checkpoint.name}"
        store.copy(str(checkpoint), location)
        return {f"{CHECKPOINT_FOLDER}/{checkpoint.name}": self._link(location)}

    def _upload_text(self, name: str, text: str) -> str:
        """Returns the link to the new file."""
        location = f"{self._attempt_folder}/{name}"
        store.write(location, text.encode())
        return self._link(location)

    def _link(self, location: str, *, writable: bool = False) -> str:
        """The URL by which a pod reaches `location`: a file on its volume, or a presigned link."""
        if not is_s3(location):
            return Path(SHARED_PATH + location.removeprefix(self._root)).as_uri()
        from pixkiln.tasks.storage.s3_client import presign  # Imports boto3.

        return presign(location, put=writable, endpoint=self._s3_endpoint)

    def send_heartbeat(self) -> None:
        """Show the pods' watchdog that a flow still follows the job."""
        store.write(self._heartbeat, str(time.time()).encode())

    def request_stop(self) -> None:
        """Ask the pods to save a checkpoint and exit."""
        store.write(self._heartbeat, pod.STOP)

    def download_logs(self) -> None:
        """Append each pod's new lines to the attempt's log."""
        log = Path(self._handle["log"])
        for node, location in enumerate(self._logs):
            offset_file = log.with_suffix(f".read-{node}")
            offset = results.read_log_offset(offset_file)
            if describe_file(location, "").size > offset:
                content = store.read(location) or b""
                results.append_lines(log, offset_file, offset, content[offset:])

    def collect(self) -> None:
        """Download the pods' output, and delete the attempt's folder. `store/` is kept."""
        results.fetch_kept_checkpoints(
            self._job_folder,
            set(store.names_in(self._attempt_folder)),
            lambda name, path: store.copy(f"{self._attempt_folder}/{name}", str(path)),
        )
        try:
            if _exists(self._output_archive):
                self._download_output()
        except (zipfile.BadZipFile, KeyError) as error:
            self.remove()  # Otherwise every retry of the run would fail on the same file.
            raise PixkilnError(
                f"The pods' output, {self._output_archive}, was damaged ({error}). Retry the run "
                "to resume from the last checkpoint that was downloaded."
            ) from None
        self.remove()

    def remove(self) -> None:
        if is_s3(self._attempt_folder):
            store.remove(self._attempt_folder, store.names_in(self._attempt_folder))
        else:
            shutil.rmtree(self._attempt_folder, ignore_errors=True)

    def _download_output(self) -> None:
        with tempfile.TemporaryDirectory(dir=self._job_folder) as scratch:
            local_copy = f"{scratch}/parcel.zip"
            store.copy(self._output_archive, local_copy)
            with zipfile.ZipFile(local_copy) as archive:
                self._unpack(archive)

    def _unpack(self, archive: zipfile.ZipFile) -> None:
        """The archive's first member is either the result or a checkpoint."""

        def extract(name: str, path: Path) -> None:
            with archive.open(name) as source, path.open("wb") as file:
                shutil.copyfileobj(source, file)

        if not archive.namelist():
            raise zipfile.BadZipFile("it is empty")
        first, *others = archive.namelist()
        if first == RESULT_FILE:
            names = {name.partition("/")[0] for name in others}
            results.fetch_result(self._job_folder, archive.read(first), names, extract)
        else:
            name = Path(first).name
            results.fetch_checkpoint(self._job_folder, name, lambda path: extract(first, path))


def _exists(location: str) -> bool:
    return bool(describe_file(location, "").stamp)

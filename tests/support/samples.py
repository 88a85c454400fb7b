"""Makes a tiny sample of each stored format, in the archives that a release's folder still lacks.

    unshare --map-root-user --mount --uts sh -c 'hostname example && mount -t tmpfs none /srv &&
        .venv/bin/python -m tests.support.samples tests/stored/NAME'

Only `home.tar.xz` needs that host name and an empty /srv. Run this for a release that changes a
format. Never regenerate a sample that has been released.
"""

import gzip
import io
import json
import os
import re
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from pixkiln.model_zoo import Classifier
from pixkiln.tasks.data import manifest
from pixkiln.tasks.jobs.jobs import Job, JobRecord
from pixkiln.tasks.registry.references import resolve_model
from pixkiln.tasks.registry.registry import Registry
from pixkiln.tasks.registry.runs import Runs
from tests.support.data import look
from tests.support.home_samples import make_home_samples
from tests.support.images import colours, write
from tests.support.installing import CHECKOUT
from tests.support.jobs import StopAfter, make_job, train_in_process
from tests.support.later_samples import make_later_samples
from tests.support.model_samples import make_model_samples
from tests.support.predictions import predict
from tests.support.servers import s3_server, upload
from tests.support.site import isolated


def make_samples(folder, scratch):
    model = _make_job_and_model(folder, scratch)
    images = colours(("red", "green", "blue"), each=2)
    files = images | {"red/cut.png": b"\x89PNG"}  # A damaged file gives a row with an error.
    write(folder / "images", files)
    _make_predictions_and_manifest(folder, scratch, model, files)
    version = _make_registered_model(folder, model)

    predictions = Classifier.load(model).predict([images[name] for name in sorted(images)])
    expected = {
        "answers": [[prediction.label, prediction.confidence] for prediction in predictions],
        "tags": version.tags,
    }
    (folder / "expected.json").write_text(json.dumps(expected))
    make_later_samples(folder, scratch)


def _make_job_and_model(folder, scratch):
    """Store a job that was stopped part of the way, and the model that it gives when resumed."""
    job = make_job(
        folder / "job", "resnet", network="simple_cnn", size=4, lr=0.01, shift=0, epochs=6
    )
    train_in_process(job, StopAfter(1))
    record = JobRecord(settings={"name": "sample"}, state="stopped", attempts=1)
    Job("job", record, job).save()

    finished = shutil.copytree(job, scratch / "finished")
    train_in_process(finished)
    return shutil.copytree(finished / "model", folder / "model")


def _make_predictions_and_manifest(folder, scratch, model, files):
    """These use S3, where a file has the same address and version on every machine."""
    with s3_server(scratch) as (address, client):
        os.environ["AWS_ENDPOINT_URL"] = address
        upload(client, files, "new/")
        predict(resolve_model(str(model)), "s3://photos/new", "s3://photos/rows.csv")
        for item in client.list_objects_v2(Bucket="photos", Prefix="rows")["Contents"]:
            content = client.get_object(Bucket="photos", Key=item["Key"])["Body"].read()
            without_local_paths = content.replace(os.fsencode(folder), b".")
            write(folder / "predictions", {item["Key"]: without_local_paths})
        manifest.write_manifest(folder / manifest.MANIFEST_FILE, look("s3://photos/new").entries)


def _make_registered_model(folder, model):
    run_id = Runs().open(
        model="a",
        job_key="a",
        title="a",
        parameters={},
        tags={},
        artifact_root=None,
    )
    version = Registry().register("sample", run_id, model=model, files=[], tags={})
    (folder / "registered").mkdir()
    mlmodel = Registry().fetch_artifact(version, "model", folder / "registered") / "MLmodel"
    without_local_paths = re.sub(r"(uri|model_code_path): /\S*/", r"\1: ", mlmodel.read_text())
    mlmodel.write_text(without_local_paths)
    return version


def _anonymise(member):
    """A tar filter that drops owners, times and compiled files."""
    if "__pycache__" in member.name:
        return None
    return member.replace(uname="", gname="", mtime=0, deep=False)


def _files_in(archive):
    """Each file's name and content, also inside a backup or a compressed file."""
    for member in filter(tarfile.TarInfo.isfile, archive):
        content = archive.extractfile(member).read()
        if member.name.endswith(".tar"):
            with tarfile.open(fileobj=io.BytesIO(content)) as inner:
                yield from _files_in(inner)
        else:
            yield member.name, gzip.decompress(content) if member.name.endswith(".gz") else content


def _check_no_local_path(path, scratch):
    folders = CHECKOUT, sys.prefix, Path.home(), scratch
    local_paths = [os.fsencode(f"{folder}/") for folder in folders]
    with tarfile.open(path) as archive:
        names = [name for name, data in _files_in(archive) if any(p in data for p in local_paths)]
    if names:
        sys.exit(f"These hold a path of this machine: {names}")


ARCHIVES = {
    "formats.tar.xz": make_samples,
    "models.tar.xz": make_model_samples,
    "home.tar.xz": make_home_samples,
}


def store(path):
    with tempfile.TemporaryDirectory() as scratch:
        environment = isolated(os.environ) | {"PIXKILN_HOME": f"{scratch}/home"}
        os.environ.clear()
        os.environ.update(environment)

        folder, draft = Path(scratch, "sample"), Path(scratch, path.name)
        folder.mkdir()
        ARCHIVES[path.name](folder, Path(scratch))
        with tarfile.open(draft, "x:xz") as archive:
            archive.add(folder, ".", filter=_anonymise)
        _check_no_local_path(draft, scratch)
        shutil.copyfile(draft, path)


if __name__ == "__main__":
    for archive_name in ARCHIVES:
        if not Path(sys.argv[1], archive_name).exists():
            store(Path(sys.argv[1], archive_name))

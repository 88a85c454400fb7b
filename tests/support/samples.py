"""Makes a tiny sample of each stored format: `python -m tests.support.samples tests/stored/NAME`.

Run it for a release that changes a format. A sample that has been released is never made again.
"""

import json
import os
import re
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from pixkiln.model_zoo import Classifier
from pixkiln.tasks._datasets import manifest
from pixkiln.tasks._launch.jobs import Job, JobRecord
from pixkiln.tasks._models.references import resolve_model
from pixkiln.tasks._tracking import registry, runs
from tests.support.data import look
from tests.support.images import colours, write
from tests.support.jobs import StopAfter, make_job, train_here
from tests.support.predictions import predict
from tests.support.servers import s3_server, upload
from tests.support.site import isolated


def make(folder, scratch):
    job = make_job(
        folder / "job", "resnet", network="simple_cnn", size=4, lr=0.01, shift=0, epochs=6
    )
    train_here(job, StopAfter(1))
    Job("job", JobRecord(settings={"name": "sample"}, state="stopped", attempts=1), job).save()
    train_here(finished := Path(shutil.copytree(job, scratch / "finished")))
    model = shutil.copytree(finished / "model", folder / "model")
    write(folder / "images", files := colours(("red", "green", "blue"), each=2))
    answers = Classifier.load(model).predict([files[name] for name in sorted(files)])

    with s3_server(scratch) as (address, bucket):
        os.environ["AWS_ENDPOINT_URL"] = address
        upload(bucket, files | {"red/cut.png": b"\x89PNG"}, "new/")
        (folder / "images/red/cut.png").write_bytes(b"\x89PNG")
        predict(resolve_model(str(model)), "s3://photos/new", "s3://photos/rows.csv")
        for item in bucket.list_objects_v2(Bucket="photos", Prefix="rows")["Contents"]:
            content = bucket.get_object(Bucket="photos", Key=item["Key"])["Body"].read()
            write(folder / "predictions", {item["Key"]: content})
        manifest.write_manifest(folder / manifest.MANIFEST_FILE, look("s3://photos/new").entries)

    same = {"tags": {}, "timeout_seconds": 0}
    run = runs.open_run(
        model="a", job_key="a", title="a", parameters={}, artifact_root=None, **same
    )
    version = registry.register("sample", run, model_folder=model, files=[], **same)
    card = registry.fetch_artifact(version, "model", folder / "registered") / "MLmodel"
    card.write_text(re.sub(r"(uri|model_code_path): /\S*/", r"\1: ", card.read_text()))
    expected = {"answers": [[a.label, a.confidence] for a in answers], "tags": version.tags}
    (folder / "expected.json").write_text(json.dumps(expected))


def anonymous(member):
    return (
        None
        if "__pycache__" in member.name
        else member.replace(uname="", gname="", mtime=0, deep=False)
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        variables = isolated(os.environ) | {"PIXKILN_HOME": f"{scratch}/home"}
        os.environ.clear()
        os.environ.update(variables)
        (folder := Path(scratch, "sample")).mkdir()
        (folder / "registered").mkdir()
        make(folder, Path(scratch))
        with tarfile.open(Path(sys.argv[1], "formats.tar.xz"), "x:xz") as archive:
            archive.add(folder, ".", filter=anonymous)

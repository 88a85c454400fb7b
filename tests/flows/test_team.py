"""A team's own servers and two workers, with a secret planted in every variable that takes one."""

import gzip
import json
import shutil
from contextlib import suppress

import httpx
import psutil
import pytest

from tests.support.images import colours
from tests.support.predictions import rows_in
from tests.support.servers import s3_server, upload
from tests.support.site import FINAL, Site, wait_for
from tests.support.team import PASSWORD, team_mlflow, team_server, worker

PLANTED = {
    "AWS_SECRET_ACCESS_KEY": "testing-secret",
    "CLORE_API_KEY": "clore-key-93b2",
    "HF_TOKEN": "hub-token-11c8",
    "WANDB_API_KEY": "a0" * 20,
}
SECRETS = [*PLANTED.values(), PASSWORD, "mlflow-password-5e77"]


@pytest.mark.full
def test_one_worker_trains_another_predicts_and_no_secret_is_left_anywhere(tmp_path, need):
    need(shutil.which("initdb"), "PostgreSQL")
    site = Site(tmp_path / "team", HOME=str(tmp_path), **PLANTED)
    seen = set()

    def finish(run):
        def look():
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    seen.add(" ".join(process.cmdline()))
            return site.state(run)["type"] in FINAL

        wait_for(look)
        assert site.state(run)["type"] == "COMPLETED", site.log(run)
        return [site.api("GET", f"/flow_runs/{run}"), site.log(run), site.of_run("artifacts", run)]

    with s3_server(tmp_path, need(shutil.which("minio"), "minio")) as (address, bucket):
        upload(bucket, colours(prefix="tiles/"))
        site.env["AWS_ENDPOINT_URL"] = address
        with team_server(site), team_mlflow(site):
            anonymous = httpx.post(site.addresses["PREFECT_API_URL"] + "/flow_runs/filter")
            assert anonymous.status_code == 401
            uri = site.env["MLFLOW_TRACKING_URI"].replace("//", f"//team:{SECRETS[-1]}@")
            site.env["MLFLOW_TRACKING_URI"] = uri
            said = [site.pixkiln("deploy", "--retrain-dataset", "s3://photos/tiles").stdout]
            with worker(site, "one", "gpu"):
                asked = {"epochs": 3, "output": str(site.folder / "out"), "wandb_project": "team"}
                said += finish(site.submit("train/retrain", **asked))
            with worker(site, "two"):
                asked = {"images": "s3://photos/tiles/red", "output": str(site.folder / "rows.csv")}
                said += finish(site.submit("predict/folder", model="tiles", **asked))
            assert {row["label"] for row in rows_in(site.folder / "rows.csv")} == {"red"}
            said.append(site.api("POST", "/events/filter", {}))
        keys = [item["Key"] for item in bucket.list_objects_v2(Bucket="photos")["Contents"]]
        stored = {key: bucket.get_object(Bucket="photos", Key=key)["Body"].read() for key in keys}

    assert any(key.endswith("report.html") for key in keys) and any(".trainer" in s for s in seen)
    files = (path for path in site.folder.rglob("*") if path.is_file())
    stored |= {str(path): path.read_bytes() for path in files}
    stored |= {"Prefect": json.dumps(said).encode(), "processes": " ".join(seen).encode()}
    assert any(name.endswith("record.json") for name in stored)
    for name, content in stored.items():
        content = gzip.decompress(content) if name.endswith(".gz") else content
        assert not [secret for secret in SECRETS if secret.encode() in content], name

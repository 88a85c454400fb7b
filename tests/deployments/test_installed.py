"""pixkiln as users install it: outside the checkout, and beside files with its folders' names."""

import subprocess
from pathlib import Path

import pytest
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder

from tests.support.images import colours, write
from tests.support.installing import CHECKOUT, git_url, install, installed_site, wheel_from_sdist


@pytest.mark.parametrize("builder", [SdistBuilder, WheelBuilder])
def test_a_teams_passwords_are_not_packaged(builder):
    is_packaged = builder(str(CHECKOUT)).config.include_path
    assert is_packaged("deployments/team/env.example") and not is_packaged("deployments/.env")


@pytest.mark.full
def test_a_git_url_and_the_wheel_give_every_file(tmp_path):
    def files(source):
        _, packages = install(tmp_path / source.__name__, source)
        found = (p for p in (packages / "pixkiln").rglob("*") if p.is_file() and p.suffix != ".pyc")
        return {path.relative_to(packages): path.read_bytes() for path in found}

    from_git = files(git_url)
    listing = ["git", "ls-files", "deployments", "flows", "tasks", "model_zoo"]
    sources = subprocess.check_output(listing, cwd=CHECKOUT, text=True).splitlines()
    assert "deployments/team/start.sh" in sources
    assert {Path("pixkiln", name) for name in sources} <= from_git.keys()
    assert from_git == files(wheel_from_sdist)


@pytest.mark.full
def test_the_deployment_runs_beside_a_decoy(tmp_path):
    scripts, _ = install(tmp_path, wheel_from_sdist)
    decoys = dict.fromkeys(("tasks.py", "flows.py", "model_zoo.py"), b"raise SystemExit('decoy')")
    work = write(tmp_path / "work", decoys | colours(prefix="paints/"))
    with installed_site(work, scripts) as site:
        site.up()
        deployment = site.deployment("train/cifar")["id"]
        request = {
            "parameters": {"dataset": str(work / "paints"), "epochs": 2},
            "job_variables": {"working_dir": str(work)},
        }
        flow_run = site.api("POST", f"/deployments/{deployment}/create_flow_run", request)["id"]
        assert site.finish(flow_run)["type"] == "COMPLETED", site.log(flow_run)
        assert site.mlflow().get_model_version_by_alias("paints", "champion").version == "1"

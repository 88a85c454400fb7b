"""pixkiln as users install it: outside the checkout, and beside files with its folders' names."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.images import colours, write
from tests.support.site import Site

CHECKOUT = Path(__file__).parents[2]


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


def wheel_from_sdist(folder):
    run(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", folder, cwd=CHECKOUT)
    (sdist,) = folder.glob("*.tar.gz")
    run(sys.executable, "-m", "pip", "wheel", "--no-index", "--no-deps", "--no-build-isolation",
        "-w", folder, sdist)  # fmt: skip
    return next(folder.glob("*.whl"))


def git_url(folder):
    shutil.copytree(
        CHECKOUT,
        folder,
        symlinks=True,
        ignore=shutil.ignore_patterns(".venv", ".git", ".*_cache", "__pycache__", ".tools"),
    )
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for words in (("init", "-q"), ("add", "."), (*author, "commit", "-qm", "All")):
        run("git", *words, cwd=folder)
    return f"git+{folder.as_uri()}"


def install(tmp_path, source):
    venv.create(tmp_path / "venv")
    scripts = tmp_path / "venv/bin"
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    # The dependencies are borrowed. A folder that is added this way does not run its own .pth
    # files, so the editable pixkiln stays out.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    flags = "--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"
    run(scripts / "python", "-m", "pip", "install", *flags, source(tmp_path / "source"))
    return scripts, packages


@pytest.mark.full
def test_a_git_url_gives_the_files_of_the_wheel(tmp_path):
    def files(source):
        _, packages = install(tmp_path / source.__name__, source)
        found = (p for p in (packages / "pixkiln").rglob("*") if p.is_file() and p.suffix != ".pyc")
        return {path.relative_to(packages): path.read_bytes() for path in found}

    from_git = files(git_url)
    assert Path("pixkiln/deployments/prefect.yaml") in from_git
    assert from_git == files(wheel_from_sdist)


@pytest.mark.full
def test_the_deployment_runs_beside_a_decoy(tmp_path):
    scripts, packages = install(tmp_path, wheel_from_sdist)
    decoys = dict.fromkeys(("tasks.py", "flows.py", "model_zoo.py"), b"raise SystemExit('decoy')")
    work = write(tmp_path / "work", decoys | colours(prefix="paints/"))
    with Site(work, scripts=scripts) as site:
        where = site.call("python", "-c", "import pixkiln.tasks; print(pixkiln.tasks.__file__)")
        assert where.stdout.startswith(str(packages))
        site.up()
        deployment = site.deployment("train/cifar")["id"]
        request = {
            "parameters": {"dataset": str(work / "paints"), "epochs": 2},
            "job_variables": {"working_dir": str(work)},
        }
        flow_run = site.api("POST", f"/deployments/{deployment}/create_flow_run", request)["id"]
        assert site.finish(flow_run)["type"] == "COMPLETED", site.log(flow_run)
        assert site.mlflow().get_model_version_by_alias("paints", "champion").version == "1"

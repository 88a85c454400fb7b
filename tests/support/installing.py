"""Installing pixkiln into an environment of its own, without a package index."""

import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

from tests.support.site import Site

CHECKOUT = Path(__file__).parents[2]


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


def wheel_from_sdist(folder):
    run(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", folder, cwd=CHECKOUT)
    (sdist,) = folder.glob("*.tar.gz")
    run(sys.executable, "-m", "pip", "wheel", "--no-index", "--no-deps", "--no-build-isolation",
        "--quiet", "-w", folder, sdist)  # fmt: skip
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


def install(folder, source):
    """Make `folder/venv` anew. `source` fills a new folder, and returns what pip is given."""
    venv.create(folder / "venv", clear=True)
    scripts = folder / "venv/bin"
    (packages,) = folder.glob("venv/lib/*/site-packages")
    # The dependencies are borrowed. A folder that is added this way does not run its own .pth
    # files, so the editable pixkiln stays out.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    flags = "--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"
    with tempfile.TemporaryDirectory() as scratch:
        requirement = source(Path(scratch, "source"))
        run(scripts / "python", "-m", "pip", "install", "--quiet", *flags, requirement)
    return scripts, packages


def installed_site(folder, scripts, **options):
    """A site that cannot import the checkout."""
    site = Site(folder, scripts=scripts, **options)
    site.env.pop("PYTHONPATH", None)
    where = site.call("python", "-c", "import pixkiln.tasks; print(pixkiln.tasks.__file__)")
    assert Path(where.stdout).is_relative_to(scripts.parent), where.stdout
    return site

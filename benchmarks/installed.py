"""Installs pixkiln outside the checkout, from a wheel and from a git URL, and uses each."""

import tempfile
import tomllib
from pathlib import Path

from benchmarks.rig import check_targets
from tests.support.images import colours, write
from tests.support.installing import CHECKOUT, git_url, install, installed_site, wheel_from_sdist
from tests.support.predictions import rows_in
from tests.support.serving import served_predictions

SOURCES = {"wheel": wheel_from_sdist, "git URL": git_url}
CLASSES = ("blue", "red")


def use(site):
    version = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["version"]
    yield f"it is release {version}", site.pixkiln("--version").stdout.strip() == version

    write(site.folder / "paints", colours(CLASSES))
    result = site.json("train", "--dataset", "paints")
    yield f"it trains, to {result['accuracy']:.0%}", result["promoted"] and result["accuracy"] > 0.9

    images = colours(CLASSES, each=2, first=100)
    labels = [Path(name).parent.name for name in images]
    write(site.folder / "new", images)
    site.pixkiln("predict", "new", "--model", "paints", "--output", "rows.csv")
    yield "it predicts", [row["label"] for row in rows_in(site.folder / "rows.csv")] == labels
    served = served_predictions(site, "paints", images.values())
    yield "it serves", [each["label"] for each in served] == labels


def main():
    checks = []
    for name, source in SOURCES.items():
        with tempfile.TemporaryDirectory() as folder:
            scripts, _ = install(Path(folder), source)
            site = installed_site(Path(folder, "work"), scripts)
            checks += [(f"{name}: {text}", is_met) for text, is_met in use(site)]
    check_targets(*checks)


if __name__ == "__main__":
    main()

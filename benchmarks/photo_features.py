"""What the benchmarks of a probe's features share: the photo suite, without Prefect."""

import argparse
import os
import random
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path

from benchmarks.rig import scratch_site
from pixkiln.tasks.config.analysis_parameters import ReviewParameters
from pixkiln.tasks.runtime.text import write_csv
from pixkiln.tasks.steps.data import fetch_dataset, prepare_review
from tests.support.images import REAL_DATA

SETS = ("trash", "clothing", "coffee", "solar")


def parser(description):
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument(
        "--home", help="A PIXKILN_HOME to use, whose cached features are reused."
    )
    arguments.add_argument("--images", type=int, default=700, help="How many of each set to use.")
    return arguments


@contextmanager
def photo_suite(home, sets=SETS, splits=("train",)):
    """Yield a folder that has each set's training images, or those of other `splits`."""
    with scratch_site() as site, tempfile.TemporaryDirectory() as folder:
        os.environ["PIXKILN_HOME"] = home or str(site.home)
        for name in sets:
            with tarfile.open(REAL_DATA / "photos" / f"{name}.tar.gz") as archive:
                members = (each for each in archive if set(Path(each.name).parts) & set(splits))
                archive.extractall(folder, members, filter="data")
        yield Path(folder)


def sample_of(folder, count):
    """The labels of some of a set's photos, by path."""
    paths = sorted(folder.glob("train/*/*"))
    random.Random(0).shuffle(paths)
    return {path: path.parent.name for path in paths[:count]}


def prepare_labelled(labels, table):
    write_csv(table, ("path", "label"), ((str(path), label) for path, label in labels.items()))
    return prepare(table)


def prepare(dataset, **parameters):
    """The first two steps of the review flow."""
    params = ReviewParameters(dataset=str(dataset), **parameters)
    return prepare_review.fn(fetch_dataset.fn(params.dataset), params)

"""Accuracy, calibration and time on the photo suite, beside the release and two peers.

`python -m benchmarks.quality --help` shows how to run a part of it. All scores are counted here,
from the prediction files.
"""

import argparse
import csv
import json
import resource
import shutil
import statistics
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer

from benchmarks import quality_table
from benchmarks.rig import check_targets, scratch_site
from tests.support.images import REAL_DATA
from tests.support.site import Site

SINGLE_LABEL_SETS = ("trash", "clothing", "coffee", "solar")
MULTI_LABEL_SET = "leaves"
CONTENDERS = ("pixkiln", "release", "fastai", "timm", "compact", "pixkiln-30")
FLAGS = {"compact": ("--recipe", "compact"), "pixkiln-30": ("--time-limit-minutes", 30)}
CALIBRATION_BINS = 15
OUTSIDERS_PER_SET = 25
REPOSITORY = Path(__file__).parents[1]


def cpu_seconds_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def timed(function, *arguments, **options):
    start_cpu = cpu_seconds_of_children()
    start = time.monotonic()
    function(*arguments, **options)
    return {
        "seconds": time.monotonic() - start,
        "cpu_seconds": cpu_seconds_of_children() - start_cpu,
    }


def labels_of_test_images(photos, name):
    """The set of true labels of each test image, by its path."""
    if name != MULTI_LABEL_SET:
        return {path: {path.parent.name} for path in sorted(photos.glob(f"{name}/test/*/*"))}
    paths = {path.stem: path for path in photos.glob(f"{name}/images/*")}
    rows = read_rows(photos / name / "labels.csv")
    return {
        paths[row["id"]]: {key for key, value in row.items() if key != "id" and value == "1"}
        for row in rows
        if row["split"] == "test"
    }


def outsiders(photos, name):
    """An even sample of the other sets' test images. `coffee` is cropped from `leaves`."""
    related = {"coffee", MULTI_LABEL_SET} if name in ("coffee", MULTI_LABEL_SET) else {name}
    paths = []
    for other in set(SINGLE_LABEL_SETS) - related:
        images = list(labels_of_test_images(photos, other))
        paths += images[:: len(images) // OUTSIDERS_PER_SET]
    return sorted(paths)


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def calibration_error(confidences, is_correct):
    bins = np.minimum((confidences * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    return np.abs(np.bincount(bins, weights=confidences - is_correct)).sum() / len(bins)


def score(rows, truth):
    """`rows` are predictions. Those of images that `truth` lacks are the outsiders."""
    own = [row for row in rows if Path(row["path"]) in truth]
    foreign = [row for row in rows if Path(row["path"]) not in truth]
    assert len(own) == len(truth)
    expected = [truth[Path(row["path"])] for row in own]
    is_multi_label = any(len(labels) != 1 for labels in expected)
    predicted = [
        set(json.loads(row["labels"])) if is_multi_label else {row["label"]} for row in own
    ]
    is_correct = np.array([left == right for left, right in zip(expected, predicted, strict=True)])
    encode = MultiLabelBinarizer().fit(expected + predicted).transform
    scores = {
        "accuracy": is_correct.mean(),
        "macro_f1": f1_score(encode(expected), encode(predicted), average="macro"),
    }
    if not is_multi_label:
        confidences = np.array([float(row["confidence"]) for row in own])
        scores["calibration_error"] = calibration_error(confidences, is_correct)
    decisions = np.array([row.get("decision", "") for row in own])
    if any(decisions):
        is_accepted = decisions == "accept"
        scores["accepted_share"] = is_accepted.mean()
        scores["accepted_accuracy"] = is_correct[is_accepted].mean() if any(is_accepted) else None
        scores["own_unknown"] = (decisions == "unknown").mean()
        scores["other_unknown"] = statistics.mean(row["decision"] == "unknown" for row in foreign)
    return scores


def run_pixkiln(site, photos, name, images, *flags):
    """The real train and predict flows, from an empty cache."""

    def train():
        process = site.pixkiln("train", "--dataset", photos / name, "--name", name, *flags)
        (site.folder / "train.log").write_text(process.stderr + process.stdout)

    figures = timed(train)
    output = site.folder / "rows.csv"
    site.pixkiln("predict", *images, "--model", name, "--output", output)
    return figures, read_rows(output)


def run_peer(site, photos, name, peer, cpu_seconds):
    output = site.folder / "rows.csv"
    arguments = [REPOSITORY / "benchmarks/quality_peers.py", peer, photos / name]
    figures = timed(site.call, "python", *arguments, cpu_seconds, output)
    return figures, read_rows(output)


def measure(folder, photos, contender, name, results, release_scripts):
    truth = labels_of_test_images(photos, name)
    scripts = release_scripts if contender == "release" else Path(sys.executable).parent
    site_folder = folder / f"{contender}-{name}"
    shutil.rmtree(site_folder, ignore_errors=True)  # An interrupted run leaves a warm cache.
    with Site(site_folder, scripts=scripts) as site:
        if contender in ("fastai", "timm"):
            cpu_seconds = results["pixkiln"][name]["cpu_seconds"]
            figures, rows = run_peer(site, photos, name, contender, cpu_seconds)
        elif contender == "release":
            figures, rows = run_pixkiln(site, photos, name, truth)
        else:
            flags = FLAGS.get(contender, ())
            images = [*truth, *outsiders(photos, name)]
            figures, rows = run_pixkiln(site, photos, name, images, *flags)
    return figures | score(rows, truth)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--sets", nargs="*", default=[*SINGLE_LABEL_SETS, MULTI_LABEL_SET])
    parser.add_argument("--contenders", nargs="*", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--release", type=Path, help="the bin folder of an install of release 0.1")
    parser.add_argument("--folder", type=Path, help="keep the results here, and continue from them")
    parser.add_argument("--plot", type=Path, help="where to save the plot")
    arguments = parser.parse_args()
    if "release" in arguments.contenders and not arguments.release:
        parser.error("give --release, or leave release out of --contenders")
    return arguments


def main():
    arguments = parse_arguments()
    with scratch_site() as scratch:
        folder = (arguments.folder or scratch.folder).absolute()
        results_file = folder / "results.json"
        results = json.loads(results_file.read_text()) if results_file.exists() else {}
        photos = folder / "photos"
        for archive in (REAL_DATA / "photos").glob("*.tar.gz"):
            with tarfile.open(archive) as tar:
                tar.extractall(photos, filter="data")
        for contender in arguments.contenders:
            for name in arguments.sets:
                is_possible = name != MULTI_LABEL_SET or contender.startswith("pixkiln")
                if not is_possible or name in results.get(contender, {}):
                    continue
                row = measure(folder, photos, contender, name, results, arguments.release)
                print(contender, name, json.dumps(row), flush=True)
                results.setdefault(contender, {})[name] = row
                results_file.write_text(json.dumps(results, indent=1))
    print(quality_table.markdown(results))
    if arguments.plot:
        quality_table.plot(results, SINGLE_LABEL_SETS, arguments.plot)
    check_targets(*quality_table.targets(results, SINGLE_LABEL_SETS, MULTI_LABEL_SET))


if __name__ == "__main__":
    main()

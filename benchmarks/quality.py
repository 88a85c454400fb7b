"""Accuracy, calibration and CPU time on the photo suite and the hard suite, beside two peers.

    python -m benchmarks.quality --folder runs --sets blood --systems pixkiln timm
    python -m benchmarks.quality --folder runs --sets blood --systems pixkiln --name x -- --seed 1
    python -m benchmarks.quality --folder runs --systems

Each result is appended to the folder's results.jsonl, so the parts can run apart, or side by side.
The table shows the latest result of each system on each set. The last command only prints it.
Flags after `--` go to `pixkiln train`, or to the peer's script. `make peers` installs the peers.
"""

import argparse
import csv
import json
import shutil
import statistics
import sys
import tarfile
from pathlib import Path

import numpy as np
from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer

from benchmarks import quality_table
from benchmarks.quality_peers.run import run_peer, thread_limits, timed
from benchmarks.quality_table import HARD_SUITE, MULTI_LABEL_SET, PEERS, PHOTO_SUITE
from benchmarks.rig import check_targets, scratch_site
from tests.support.images import REAL_DATA
from tests.support.site import Site

SETS = (*PHOTO_SUITE, *HARD_SUITE, MULTI_LABEL_SET)
FLAGS = {
    "pixkiln": (),
    "compact": ("--recipe", "compact"),
    "pixkiln-30": ("--time-limit-minutes", 30),
}
SYSTEMS = (*FLAGS, *PEERS)
THREADS = {"pixkiln-30": 2}
CALIBRATION_BINS = 10  # As in `train`, so that its own figure is comparable.
SCORES_OF_TRAIN = "accuracy", "macro_f1", "calibration_error", "accepted_share", "accepted_accuracy"
OUTSIDERS_PER_SET = 25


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
    for other in set(PHOTO_SUITE) - related:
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


def measure_pixkiln(site, photos, name, flags, train_only):
    """The real train and predict commands, from an empty cache. Only `train` is timed."""
    output = site.folder / "output"
    command = "train", "--dataset", photos / name, "--name", name, "--output", output, "--json"
    process, figures = timed(site.pixkiln, *command, *flags)
    (site.folder / "train.log").write_text(process.stderr)
    card = json.loads((output / "model/model.json").read_text())
    recipe, size = card["provenance"]["recipe"]["name"], card["preprocessing"]["size"]
    figures["method"] = f"{recipe}: {card['network']} at {size} px"
    if cascade := (card["calibration"] or {}).get("cascade"):
        figures["method"] += f", {cascade['early_share']:.0%} answered at {cascade['size']} px"
    if train_only:
        result = json.loads(process.stdout)
        scores = {key: result[key] for key in SCORES_OF_TRAIN}
        return figures | scores | {"own_unknown": result["unknown_share"]}
    truth = labels_of_test_images(photos, name)
    rows = site.folder / "rows.csv"
    site.pixkiln("predict", *truth, *outsiders(photos, name), "--model", name, "--output", rows)
    return figures | score(read_rows(rows), truth)


def measure(system, name, photos, arguments):
    title = arguments.name or system
    threads = arguments.threads or THREADS.get(system, 1)
    if system in PEERS:
        ours = quality_table.read(arguments.folder).get("pixkiln", {}).get(name, {})
        budget = arguments.cpu_seconds or ours.get("cpu_seconds")
        if not budget:
            sys.exit(
                f"{system} has no budget for {name}. Run pixkiln first, or give --cpu-seconds."
            )
        train, truth = photos.glob(f"{name}/train/*/*"), labels_of_test_images(photos, name)
        flags = "--cpu-seconds", budget, *arguments.flags
        figures, rows = run_peer(system, train, truth, *flags, threads=threads)
        figures |= score(rows, truth)
    else:
        flags = *FLAGS[system], *arguments.flags
        folder = arguments.folder / f"{title}-{name}"
        shutil.rmtree(folder, ignore_errors=True)  # An earlier run leaves a warm cache.
        with Site(folder, **thread_limits(threads)) as site:
            figures = measure_pixkiln(site, photos, name, flags, arguments.train_only)
    return {"system": title, "set": name, "flags": flags, "threads": threads, **figures}


def unpack(names, photos):
    for name in names:
        if not (photos / name).exists():
            with tarfile.open(REAL_DATA / f"photos/{name}.tar.gz") as tar:
                tar.extractall(photos, filter="data")


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--systems", nargs="*", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--folder", type=Path, help="keep the results, logs and models here")
    parser.add_argument("--name", help="the system's name in the table")
    parser.add_argument("--threads", type=int, help="one by default, and two for pixkiln-30")
    parser.add_argument("--cpu-seconds", type=float, help="a peer's budget; by default pixkiln's")
    parser.add_argument(
        "--train-only", action="store_true", help="take the scores from `train`, and do not predict"
    )
    parser.add_argument("--plot", type=Path, help="where to save the plot")
    parser.add_argument("flags", nargs="*", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if (arguments.name or arguments.flags) and len(arguments.systems) != 1:
        parser.error("--name and further flags are for one system: choose it with --systems")
    return arguments


def main():
    arguments = parse_arguments()
    with scratch_site() as scratch:
        arguments.folder = (arguments.folder or scratch.folder).absolute()
        photos = scratch.folder / "photos"
        for system in arguments.systems:
            needs_outsiders = system not in PEERS and not arguments.train_only
            for name in arguments.sets:
                if name == MULTI_LABEL_SET and system in (*PEERS, "compact"):
                    continue
                unpack([name, *(PHOTO_SUITE if needs_outsiders else ())], photos)
                quality_table.append(arguments.folder, measure(system, name, photos, arguments))
        results = quality_table.read(arguments.folder)
    print(quality_table.markdown(results))
    if arguments.plot:
        quality_table.plot(results, arguments.plot)
    check_targets(*quality_table.targets(results))


if __name__ == "__main__":
    main()

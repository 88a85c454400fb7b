"""How well `train --normal-class` finds defects, beside anomalib's PatchCore.

python -m benchmarks.anomalies [SET...] [--no-peer]

Both learn from a set's good training images, and score its whole test split on one core.
"""

import argparse
import json
import tarfile
from pathlib import Path

from sklearn.metrics import roc_auc_score

from benchmarks.quality_peers.run import run_peer, thread_limits, timed
from benchmarks.rig import check_targets, scratch_site
from tests.support.images import REAL_DATA

NORMAL_CLASSES = {"coffee": "health", "solar": "good"}


def measure_pixkiln(site, folder, normal):
    """The other training images are left out, as they would only calibrate the confidence."""
    wanted = ("--include", f"train/{normal}/*", "--include", "test/*")
    command = ("train", "--dataset", folder, "--normal-class", normal, *wanted, "--json")
    process, figures = timed(site.pixkiln, *command, **thread_limits(1))
    return json.loads(process.stdout) | figures


def measure_patchcore(folder, normal):
    figures, rows = run_peer(
        "anomalib", sorted(folder.glob(f"train/{normal}/*")), list(folder.glob("test/*/*"))
    )
    is_anomaly = [Path(row["path"]).parent.name != normal for row in rows]
    return figures | {"auroc": roc_auc_score(is_anomaly, [row["score"] for row in rows])}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sets", nargs="*", default=list(NORMAL_CLASSES))
    parser.add_argument("--no-peer", action="store_true")
    arguments = parser.parse_args()
    checks = []
    with scratch_site() as site:
        for name in arguments.sets:
            with tarfile.open(REAL_DATA / f"photos/{name}.tar.gz") as archive:
                archive.extractall(site.folder, filter="data")
            folder, normal = site.folder / name, NORMAL_CLASSES[name]
            own = measure_pixkiln(site, folder, normal)
            print(
                f"{name}: AUROC {own['auroc']:.1%} in {own['cpu_seconds']:.0f} CPU-s, with "
                f"{own['false_alarm_rate']:.1%} false alarms and {own['miss_rate']:.1%} missed",
                flush=True,
            )
            if not arguments.no_peer:
                peer = measure_patchcore(folder, normal)
                text = (
                    f"{name}: PatchCore has {peer['auroc']:.1%} in {peer['cpu_seconds']:.0f} CPU-s"
                )
                checks.append((text, own["auroc"] >= peer["auroc"]))
    check_targets(*checks)


if __name__ == "__main__":
    main()

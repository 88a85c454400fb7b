"""Kills and outages at seeded moments. Nothing may be lost or doubled.

Each flag is a number of faults. Those in training take by far the longest.
"""

import argparse
import logging
import random
import tempfile
from pathlib import Path

from benchmarks.faults.injection import check_family, local_and_served_stores
from benchmarks.faults.operations import FAMILIES
from benchmarks.faults.training import check_training
from benchmarks.rig import check_targets


def check_operations(counts, seed):
    with (
        tempfile.TemporaryDirectory() as folder,
        local_and_served_stores(Path(folder)) as stores,
    ):
        for family, count in counts.items():
            rng = random.Random(f"{family} {seed}")
            yield check_family(family, FAMILIES[family], stores, count, rng)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--training", type=int, default=50)
    for family in FAMILIES:
        parser.add_argument(f"--{family}", type=int, default=40)
    flags = vars(parser.parse_args())

    logging.getLogger("pixkiln").setLevel(logging.ERROR)
    checks = []
    if counts := {family: flags[family] for family in FAMILIES if flags[family]}:
        checks += check_operations(counts, flags["seed"])
    if flags["training"]:
        checks += check_training(flags["training"], flags["seed"])
    check_targets(*checks)


if __name__ == "__main__":
    main()

"""Macro-F1 with and without `--balance`, when five CIFAR classes have a thirtieth of the images."""

import statistics

from benchmarks.rig import CIFAR, conclude, files_of, scratch_site
from tests.support.images import write

RARE = ("automobile", "cat", "dog", "horse", "truck")


def is_kept(name):
    split, label, file = name.split("/")
    return split == "test" or int(file[:4]) < (100 if label in RARE else 3000)


if __name__ == "__main__":
    with scratch_site() as site:
        files = {name: content for name, content in files_of(CIFAR).items() if is_kept(name)}
        data = write(site.folder / "uneven", files)
        site.up()
        means = {}
        for flag in ("--no-balance", "--balance"):
            flags = "--dataset", data, "--epochs", 3, "--metric", "macro_f1", flag
            scores = [site.json("train", *flags, "--seed", seed)["macro_f1"] for seed in range(3)]
            print(flag, *(f"{score:.3f}" for score in scores), flush=True)
            means[flag] = statistics.mean(scores)
    plain, balanced = means.values()
    conclude((f"macro-F1 {plain:.3f} plain, {balanced:.3f} balanced (higher)", balanced > plain))

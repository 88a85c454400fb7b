"""Macro-F1 with and without `--balance`, when five CIFAR classes have a thirtieth of the images."""

import statistics

from benchmarks.rig import CIFAR, check_targets, read_archive_files, scratch_site
from tests.support.images import write

RARE_CLASSES = ("automobile", "cat", "dog", "horse", "truck")
RARE_CLASS_IMAGES = 100
COMMON_CLASS_IMAGES = 3000


def is_kept(name):
    """File names start with the image's number in its class. All test images are kept."""
    split, label, file_name = name.split("/")
    limit = RARE_CLASS_IMAGES if label in RARE_CLASSES else COMMON_CLASS_IMAGES
    return split == "test" or int(file_name[:4]) < limit


def mean_macro_f1(site, dataset, balance_flag):
    flags = ["--dataset", dataset, "--epochs", 3, "--metric", "macro_f1", balance_flag]
    scores = [site.json("train", *flags, "--seed", seed)["macro_f1"] for seed in range(3)]
    print(balance_flag, *(f"{score:.3f}" for score in scores), flush=True)
    return statistics.mean(scores)


def main():
    with scratch_site() as site:
        files = {
            name: content for name, content in read_archive_files(CIFAR).items() if is_kept(name)
        }
        dataset = write(site.folder / "uneven", files)
        site.up()
        plain = mean_macro_f1(site, dataset, "--no-balance")
        balanced = mean_macro_f1(site, dataset, "--balance")
    check_targets(
        (f"macro-F1 {plain:.3f} plain, {balanced:.3f} balanced (higher)", balanced > plain)
    )


if __name__ == "__main__":
    main()

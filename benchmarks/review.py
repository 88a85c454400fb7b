"""How well a review finds planted faults in the photo suite's training images.

python -m benchmarks.review [--home FOLDER] [--images COUNT]
"""

import statistics

import numpy as np

from benchmarks.photo_features import (
    SETS,
    parser,
    photo_suite,
    prepare_labelled,
    sample_of,
)
from benchmarks.rig import check_targets
from pixkiln.tasks.review.findings import review_dataset

SEEDS = range(3)
WRONG_SHARE = 0.05
TOP_SHARE = 0.1
STRANGERS_PER_SET = 2


def review_with_labels(labels, table):
    return review_dataset(prepare_labelled(labels, table))


def names_of(findings):
    return [finding.entry.file.name for finding in findings]


def wrong_labels_found(folder, count, seed):
    """The share of the planted labels among the top suspects, and of right suggestions for them."""
    rng = np.random.default_rng(seed)
    labels = sample_of(folder, count)
    classes = set(labels.values())
    planted = rng.choice(list(labels), round(WRONG_SHARE * len(labels)), replace=False)
    for path in planted:
        labels[path] = rng.choice(sorted(classes - {labels[path]}))
    top = review_with_labels(labels, folder / "labels.csv").suspects[: int(TOP_SHARE * len(labels))]
    truth = {str(path): path.parent.name for path in planted}
    found = [suspect for suspect in top if suspect.entry.file.name in truth]
    suggested = [suspect.suggested == truth[suspect.entry.file.name] for suspect in found]
    return len(found) / len(planted), statistics.fmean(suggested)


def outliers_found(folder, count, others):
    """The share of other sets' images that are called outliers, and of the set's own."""
    labels = sample_of(folder, count)
    own_count = len(labels)
    strangers = [path for other in others for path in sample_of(other, STRANGERS_PER_SET)]
    labels |= dict.fromkeys(strangers, next(iter(labels.values())))
    outliers = set(names_of(review_with_labels(labels, folder / "labels.csv").outliers))
    found = outliers & set(map(str, strangers))
    return len(found) / len(strangers), len(outliers - found) / own_count


def main():
    arguments = parser(__doc__).parse_args()
    count = arguments.images
    checks = []
    with photo_suite(arguments.home) as suite:
        for name in SETS:
            folder = suite / name
            found, suggested = np.mean(
                [wrong_labels_found(folder, count, seed) for seed in SEEDS], axis=0
            )
            strangers, own = outliers_found(
                folder, count, [suite / each for each in SETS if each != name]
            )
            print(
                f"{name}: {suggested:.0%} of the suggestions for found labels are right; outliers "
                f"are {strangers:.0%} of other sets' images and {own:.1%} of its own",
                flush=True,
            )
            least = 0.5 if name == "solar" else 0.9
            checks.append((f"{name}: {found:.0%} of wrong labels", found >= least))
    check_targets(*checks)


if __name__ == "__main__":
    main()

"""How well a review finds planted faults in the photo suite's training images.

python -m benchmarks.review [--home FOLDER] [--images COUNT]
"""

import io
import statistics

import numpy as np
from PIL import Image

from benchmarks.photo_features import (
    SETS,
    parser,
    photo_suite,
    prepare,
    prepare_labelled,
    sample_of,
)
from benchmarks.rig import check_targets
from pixkiln.tasks._review.findings import Review, review_dataset
from tests.support.images import write

SEEDS = range(3)
WRONG_SHARE = 0.05
TOP_SHARE = 0.1
STRANGERS_PER_SET = 2
COPIES = 200
FILTERS = [Image.Resampling[name] for name in ("NEAREST", "BILINEAR", "BICUBIC", "LANCZOS")]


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


def copies_found(folder):
    """The share of copies that join their original, and of distinct photos that join another."""
    rng = np.random.default_rng(1)
    originals = sorted(folder.glob("train/*/*"))
    copied = {}
    for number, path in enumerate(rng.choice(originals, COPIES, replace=False)):
        image = Image.open(path).convert("RGB")
        scale = rng.uniform(0.3, 1.2)
        size = (round(image.width * scale), round(image.height * scale))
        jpeg = io.BytesIO()
        image.resize(size, rng.choice(FILTERS)).save(
            jpeg, "JPEG", quality=int(rng.integers(30, 91))
        )
        name = f"train/{path.parent.name}/copy-{number}.jpg"
        write(folder, {name: jpeg.getvalue()})
        copied[name] = str(path.relative_to(folder))

    groups = [
        {entry.file.name for entry in each.entries} for each in Review(prepare(folder)).duplicates
    ]
    for name in copied:
        (folder / name).unlink()
    found = sum(any({copy, copied[copy]} <= group for group in groups) for copy in copied)
    distinct = [len(group - copied.keys()) for group in groups]
    return found / COPIES, sum(count for count in distinct if count > 1) / len(originals)


def main():
    arguments = parser(__doc__).parse_args()
    count = arguments.images
    checks = []
    with photo_suite(arguments.home) as suite:
        for name in SETS:
            folder = suite / name
            copies, confused = copies_found(folder)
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
            checks += [
                (
                    f"{name}: {found:.0%} of wrong labels",
                    found >= (0.5 if name == "solar" else 0.9),
                ),
                (f"{name}: {copies:.1%} of copies", copies >= 0.95),
                (f"{name}: {confused:.1%} of distinct photos called copies", confused < 0.02),
            ]
    check_targets(*checks)


if __name__ == "__main__":
    main()

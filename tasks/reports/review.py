"""A review's page: pictures of the likely wrong labels, the near-duplicates and the outliers."""

from collections import Counter
from pathlib import Path

from PIL import Image

from pixkiln.model_zoo.model.labels import label_kind
from pixkiln.tasks.data.manifest import SPLITS, Entry
from pixkiln.tasks.reports.pages import (
    Markup,
    escape_markdown,
    inline_photo,
    one_row_table,
    shorten,
    shown_label,
    table,
)
from pixkiln.tasks.review.findings import DuplicateGroup, Review

FILE_PICTURES = 200
ARTIFACT_PICTURES = 20
"""The most pictures in each section. Prefect keeps an artifact in its database."""
_MAX_IMAGES_OF_A_GROUP = 4
_MAX_PAIRS_SHOWN = 5
_MAX_PATH_WIDTH = 48
_NONE = "None was found."


def review_title(review: Review) -> str:
    return f"Review of {review.data.title}"


def review_counts(review: Review) -> str:
    return (
        f"{len(review.suspects):,} suspect label(s), {len(review.outliers):,} outlier(s), "
        f"{len(review.duplicates):,} group(s) of near-duplicates"
    )


def review_page(review: Review, folder: Path, max_pictures: int) -> list[str]:
    counts = {
        "Images": sum(review.data.counts[split] for split in SPLITS),
        "Suspect labels": len(review.suspects),
        "Groups of near-duplicates": len(review.duplicates),
        "Across labels": sum(group.crosses_labels for group in review.duplicates),
        "Across splits": sum(group.crosses_splits for group in review.duplicates),
        "Outliers": len(review.outliers),
    }
    return [
        f"# {escape_markdown(review_title(review))}",
        one_row_table({heading: f"{count:,}" for heading, count in counts.items()}),
        f"The complete lists are in {escape_markdown(folder)}.",
        "## Suspect labels",
        *(_suspects(review, max_pictures) if review.suspects else [_NONE]),
        "## Near-duplicates",
        *(_duplicates(review, max_pictures) if review.duplicates else [_NONE]),
        "## Outliers",
        *(_outliers(review, max_pictures) if review.outliers else [_NONE]),
    ]


def _suspects(review: Review, max_pictures: int) -> list[str]:
    kind = label_kind(review.data)
    rows = []
    for line, (entry, suggested, confidence) in enumerate(review.suspects[:max_pictures], 2):
        suggestion = shown_label(suggested, kind)
        cells = (_label(entry), suggestion, f"{confidence:.1%}", entry.split, line, _path(entry))
        rows.append((_picture(review, entry), *cells))
    pairs = Counter(
        f"{_label(entry)} → {shown_label(suggested, kind)}"
        for entry, suggested, _ in review.suspects
    )
    common = "; ".join(f"{pair} ({count:,})" for pair, count in pairs.most_common(_MAX_PAIRS_SHOWN))
    return [
        "A classifier that was not trained on these images disagrees with their labels. Here are "
        f"{len(rows):,} of {len(review.suspects):,}, the most suspect first. Confidence is the "
        "probability that the label is wrong. Further down the list, more of the images are only "
        "difficult, and not mislabelled. Correct the column `label` in `suspects.csv`, and give "
        "that file as `extra_dataset` to `pixkiln train`, or in the form of train/custom.",
        f"Most common: {escape_markdown(common)}.",
        table(("Image", "Label", "Suggested", "Confidence", "Split", "Line", "File"), rows),
    ]


def _duplicates(review: Review, max_pictures: int) -> list[str]:
    blocks = []
    pictures = 0
    for number, group in enumerate(review.duplicates, 1):
        if pictures >= max_pictures:
            blocks.append(f"`near_duplicates.csv` has all {len(review.duplicates):,} groups.")
            break
        shown = _most_varied(group)
        pictures += len(shown)
        blocks.append(f"**Group {number}:** {len(group.entries):,} images{_problem(group)}.")
        header = [_picture(review, entry) for entry in shown]
        labels = [f"{_label(entry)}, in {entry.split}" for entry in shown]
        paths = [shorten(entry.file.name, 2 * _MAX_PATH_WIDTH // len(shown)) for entry in shown]
        blocks.append(table(header, [labels, paths]))
    advice = (
        "Copies with different labels are label noise. Training uses each group in only one "
        "split, and leaves out its images in the others."
    )
    return [advice, *blocks]


def _most_varied(group: DuplicateGroup) -> list[Entry]:
    """A few of the group's images, among them one of each label and split."""
    kinds = {(entry.labels, entry.split): entry for entry in reversed(group.entries)}
    first_of_kind = {id(entry) for entry in kinds.values()}
    in_order = sorted(group.entries, key=lambda entry: id(entry) not in first_of_kind)
    return in_order[:_MAX_IMAGES_OF_A_GROUP]


def _problem(group: DuplicateGroup) -> str:
    crossed = {"labels": group.crosses_labels, "splits": group.crosses_splits}
    names = " and ".join(name for name, applies in crossed.items() if applies)
    return f", **across {names}**" if names else ""


def _outliers(review: Review, max_pictures: int) -> list[str]:
    rows = [
        (_picture(review, entry), _label(entry), f"{similarity:.2f}", entry.split, _path(entry))
        for entry, similarity in review.outliers[:max_pictures]
    ]
    return [
        f"These images are unlike the others. Here are {len(rows):,} of {len(review.outliers):,}, "
        "the least similar first. Remove those that do not belong. A rare but real case is worth "
        "keeping.",
        table(("Image", "Label", "Similarity", "Split", "File"), rows),
    ]


def _picture(review: Review, entry: Entry) -> Markup:
    return inline_photo("Thumbnail", Image.fromarray(review.pixels(entry)))


def _label(entry: Entry) -> str:
    return shown_label(entry.label, label_kind(entry))


def _path(entry: Entry) -> str:
    return shorten(entry.file.name, _MAX_PATH_WIDTH)

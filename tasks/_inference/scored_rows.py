"""The table that `evaluate --output` writes, with one row for each scored image."""

from pathlib import Path

from pixkiln.tasks._datasets.prepared import Dataset, used_entries
from pixkiln.tasks._inference.evaluation import Predictions
from pixkiln.tasks._models.output_kinds import SCORED_COLUMNS
from pixkiln.tasks._system.text import write_csv


def write_scored_rows(path: Path, data: Dataset, predictions: Predictions) -> None:
    """The rows are in the manifest's order. Copies of an image count once, as in the scores."""
    remaining = dict(predictions)
    rows = []
    for entry in used_entries(data):
        image = remaining.pop(entry.digest, None)
        if image:
            is_correct = int(image.label == image.predicted)
            prediction = (image.predicted, round(image.confidence, 6), image.decision)
            rows.append((entry.file.name, image.label, *prediction, is_correct))
    write_csv(path, SCORED_COLUMNS, rows)

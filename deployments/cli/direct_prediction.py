"""`pixkiln predict` without `--output`. It runs no flow, and so needs no Prefect server."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict

from pixkiln.deployments.cli.options import format_columns, show
from pixkiln.deployments.stack.connect import use_servers
from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.config.parameters import PredictParameters
from pixkiln.tasks.config.settings import load_settings
from pixkiln.tasks.config.targets.ray import RayTarget
from pixkiln.tasks.evaluation.scorer import scoring_on
from pixkiln.tasks.prediction.heat_map_files import check_heat_map_folder, write_heat_maps
from pixkiln.tasks.prediction.listing import stream_files
from pixkiln.tasks.prediction.predictor import FilePredictor
from pixkiln.tasks.prediction.rows import Row
from pixkiln.tasks.prediction.summary import RowStats
from pixkiln.tasks.registry.references import resolve
from pixkiln.tasks.runtime.text import format_list


def print_predictions(params: PredictParameters, json: bool) -> int:
    """Print each image's label. Returns the exit status, which is 1 if no image was scored."""
    if params.shards > 1:
        raise InputError("--shards needs an --output that every worker can reach.")
    settings = load_settings()
    target = settings.prediction_target(params.target)
    if isinstance(target, RayTarget):
        raise InputError("A Ray target needs an --output, such as --output labels.csv")
    if params.explain:
        check_heat_map_folder(params.explain, params.images)
    use_servers()
    limits = settings.limits
    with redirect_stdout(sys.stderr), scoring_on(target):
        model = resolve(params.model, params.weights)
        predictor = FilePredictor(model, params.top_k, limits)
        all_rows = list(predictor.predict(stream_files(params.images, limits)))

    stats = RowStats("")
    # This counts the ignored files, and leaves them out.
    rows = list(stats.add_and_filter([all_rows]))
    if not rows:
        raise InputError(f"There is no image in {format_list(params.images)}.")

    if params.explain:
        with redirect_stdout(sys.stderr):
            write_heat_maps(model, params.images, params.explain, limits)

    result = stats.result(model.version)
    record = asdict(result) | {"predictions": [row.record() for row in rows]}
    show(json, record, *format_columns((row.path, _label_or_error(row)) for row in rows))
    return 0 if result.scored else 1


def _label_or_error(row: Row) -> str:
    if row.error:
        return f"error: {row.error}"
    labels = row.record()["labels"]
    text = f"{row.label} ({row.confidence:.1%})"
    if labels != [row.label]:  # The model is multi-label.
        text = ", ".join(labels) or "no label"
    return f"{text}  {row.decision}" if row.decision else text

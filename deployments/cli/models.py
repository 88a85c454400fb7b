"""The commands that list, promote, reproduce and export the registered models."""

import re
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from pixkiln.deployments.cli.options import Json, flags_from, show
from pixkiln.deployments.cli.runs import run_flow
from pixkiln.model_zoo.card import read_card
from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.config.analysis_parameters import ReproduceParameters
from pixkiln.tasks.config.documents import validate_model
from pixkiln.tasks.config.parameters import MODEL_NAME, ExportParameters, PromoteParameters
from pixkiln.tasks.storage.base import local_path
from pixkiln.tasks.storage.outputs import check_output, writing_output

_ALIASES = ("pending", "challenger", "previous")


def _help(field: str) -> Parameter:
    return Parameter(help=" ".join(str(PromoteParameters.model_fields[field].description).split()))


By = Annotated[str | None, _help("by")]
Reason = Annotated[str | None, _help("reason")]


def models(name: str | None = None, /, *, json: Json = False) -> None:
    """List the registered models, or one model's versions and the history of its champion.

    Examples:
      pixkiln models
      pixkiln models tiles
    """
    from pixkiln.deployments.stack import connect  # Imports psutil.

    if name is not None:
        _check_name(name)
    connect.use_servers()

    from pixkiln.deployments.cli import model_listing  # Imports numpy.

    if name is None:
        model_listing.show_models(json)
    else:
        model_listing.show_versions(name, json)


def promote(
    name: str,
    version: str,
    /,
    *,
    by: By = None,
    reason: Reason = None,
    decline: Annotated[bool, _help("decline")] = False,
    json: Json = False,
) -> None:
    """Approve the version that waits, or make any version the champion regardless of its scores.

    VERSION is pending, a number, challenger, or previous for a rollback.

    Examples:
      pixkiln promote tiles pending --by "$USER" --reason "Checked the new class"
      pixkiln promote tiles pending --decline
      pixkiln promote tiles 7
    """
    if not version.isdecimal() and version not in _ALIASES:
        raise InputError(f'VERSION is "{version}". Give a number, or one of {", ".join(_ALIASES)}.')
    asked_for = int(version) if version.isdecimal() else version
    _decide(json, name, version=asked_for, by=by, reason=reason, decline=decline)


def rollback(name: str, /, *, by: By = None, reason: Reason = None, json: Json = False) -> None:
    """Make the previous champion the champion again. A second rollback undoes the first."""
    _decide(json, name, version="previous", by=by, reason=reason)


def _check_name(name: str) -> None:
    if not re.fullmatch(MODEL_NAME, name):
        raise InputError(f'"{name}" is not the name of a model.')


def _decide(json: bool, name: str, **values: object) -> None:
    from pixkiln.deployments.stack import connect  # Imports psutil.
    from pixkiln.tasks.orchestration.manual_promotion import decide

    _check_name(name)
    params = validate_model(PromoteParameters, {"name": name, **values})
    has_prefect = connect.use_servers()
    if has_prefect:
        connect.check_prefect()
    with redirect_stdout(sys.stderr):
        decision = decide(params, has_prefect=has_prefect)
    show(json, {"name": name, "version": decision.version}, decision.summary)


@flags_from(ReproduceParameters)
def reproduce(*, json: Json = False, **values: Any) -> int:
    """Train a version again as it was, and say whether the weights are identical.

    It registers nothing. The exit status is 1 if images that the training needs are gone.

    Example:
      pixkiln reproduce tiles/3
    """
    params = validate_model(ReproduceParameters, values)

    from pixkiln.tasks.planning.reproduction import Original  # Imports numpy and httpx.

    result = run_flow("reproduce", params, Original)
    show(json, asdict(result), result.reason, *result.differences)
    return 1 if result.skipped else 0


@flags_from(ExportParameters)
def export(*, json: Json = False, **values: Any) -> None:
    """Write a model as ONNX, torch.export or a model folder, and check it against the original.

    Example:
      pixkiln export --model tiles --output tiles.onnx
    """
    from pixkiln.deployments.stack.connect import use_servers  # Imports psutil.
    from pixkiln.tasks.registry import references  # Slow to import.

    params = validate_model(ExportParameters, values)
    output = local_path(params.output)
    export_format = params.format or _format_from_suffix(output)
    if export_format != "onnx" and (params.input_size or params.jpeg is not None):
        raise InputError(
            "Only an ONNX file resizes its input, so leave out --input-size and --jpeg."
        )
    check_output(output, is_folder=export_format == "folder")

    use_servers()
    with redirect_stdout(sys.stderr):
        model = references.resolve(params.model, params.weights)

        from pixkiln.tasks.evaluation import exporting  # Imports torch.

        card = read_card(model.folder)
        is_jpeg = exporting.was_trained_on_jpeg(card) if params.jpeg is None else params.jpeg
        with writing_output(output) as draft:
            difference = exporting.export(
                model.folder,
                export_format,
                draft.path,
                with_decision=params.with_decision,
                input_size=params.input_size,
                is_jpeg=is_jpeg,
                skips=params.dynamic,
            )

    output = draft.destination
    value_range = card.preprocessing.value_range
    record = {
        "output": str(output),
        "format": export_format,
        "model_version": model.version,
        "largest_difference": difference,
        "value_range": value_range,
    }
    lines = [
        f"Exported {model.title} to {output}. Its probabilities differ from the original's by "
        f"{difference:.1g} at most."
    ]
    if export_format == "onnx":
        record["jpeg"] = is_jpeg
        lines.append(_describe_resizing(card.preprocessing.size, params.input_size, is_jpeg))
        if card.cascade and not params.dynamic:
            lines.append(
                "It runs both stages of the cascade on every image. --dynamic is faster, in ONNX "
                "Runtime."
            )
    if export_format != "folder" and "label" in exporting.output_names(card, with_decision=False):
        lines.append(
            "It has a target recall: use its output label, and not the largest probability."
        )
    if value_range and export_format != "folder":
        low, high = value_range
        lines.append(f"It takes 8-bit pixels: first scale {low:.10g} to 0 and {high:.10g} to 255.")
    show(json, record, *lines)


def _describe_resizing(size: int, input_size: tuple[int, int] | None, is_jpeg: bool) -> str:
    source, other = ("JPEG", "other pixels, give --no-jpeg")
    if not is_jpeg:
        source, other = ("PNG", "those of JPEG files, give --jpeg")
    how = f"resizes them as predict does a {source} file. For {other}."
    if input_size:
        return f"It takes pixels of height {input_size[0]} and width {input_size[1]}, and {how}"
    return (
        f"It takes pixels of any size, and {how} In OpenCV 4, give it {size} x {size} pixels, or "
        "export with --input-size."
    )


def _format_from_suffix(output: Path) -> str:
    export_format = output.suffix.lower().removeprefix(".") or "folder"
    if export_format not in ("onnx", "pt2", "folder"):
        raise InputError(f"{output} ends in neither .onnx nor .pt2, so give --format.")
    return export_format

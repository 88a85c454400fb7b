"""The command that exports a model for use outside pixkiln."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from pixkiln.deployments._cli.flags import flags_from
from pixkiln.deployments._cli.output import Json, show
from pixkiln.model_zoo._card import read_card
from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._config.documents import validate_model
from pixkiln.tasks._config.parameters import ExportParameters
from pixkiln.tasks._storage.outputs import check_output, writing_output
from pixkiln.tasks._storage.paths import local_path


@flags_from(ExportParameters)
def export(*, json: Json = False, **values: Any) -> None:
    """Write a model as ONNX, torch.export or a model folder, and check it against the original.

    Example:
      pixkiln export --model tiles --output tiles.onnx
    """
    from pixkiln.deployments._stack.connect import use_servers  # Imports psutil.
    from pixkiln.tasks._models import output_kinds, references  # Slow to import.

    params = validate_model(ExportParameters, values)
    output = local_path(params.output)
    export_format = params.format or _format_from_suffix(output)
    kind = output_kinds.MODEL_FOLDER if export_format == "folder" else output_kinds.EXPORTED_MODEL
    check_output(output, kind)

    use_servers()
    with redirect_stdout(sys.stderr):
        model = references.resolve(params.model, params.weights)

        from pixkiln.tasks._models import exporting  # Imports torch.

        with writing_output(output, kind) as draft:
            difference = exporting.export(
                model.folder, export_format, draft.path, with_decision=params.with_decision
            )

    output = draft.destination
    value_range = read_card(model.folder).preprocessing.value_range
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
    if value_range and export_format != "folder":
        low, high = value_range
        lines.append(f"It takes 8-bit pixels: first scale {low:.10g} to 0 and {high:.10g} to 255.")
    show(json, record, *lines)


def _format_from_suffix(output: Path) -> str:
    export_format = output.suffix.lower().removeprefix(".") or "folder"
    if export_format not in ("onnx", "pt2", "folder"):
        raise InputError(f"{output} ends in neither .onnx nor .pt2, so give --format.")
    return export_format

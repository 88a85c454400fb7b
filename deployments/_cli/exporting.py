"""The command that exports a model for use outside pixkiln."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from pixkiln.deployments._cli.flags import flags_from
from pixkiln.deployments._cli.output import Json, show
from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._config.documents import validate_model
from pixkiln.tasks._config.parameters import ExportParameters
from pixkiln.tasks._storage.paths import check_writable, local_path


@flags_from(ExportParameters)
def export(*, json: Json = False, **values: Any) -> None:
    """Write a model as ONNX, torch.export or a model folder, and check it against the original.

    Example:
      pixkiln export --model tiles --output tiles.onnx
    """
    from pixkiln.deployments._stack.connect import use_servers  # Imports psutil.
    from pixkiln.tasks._models import references  # Slow to import.

    params = validate_model(ExportParameters, values)
    output = local_path(params.output)
    export_format = params.format or _format_from_suffix(output)
    if export_format == "folder":
        references.check_model_target(output)
    else:
        _check_output_file(output, export_format)

    use_servers()
    with redirect_stdout(sys.stderr):
        model = references.resolve(params.model, params.weights)

        from pixkiln.tasks._models import exporting  # Imports torch.

        difference = exporting.export(model.folder, export_format, output)

    record = {
        "output": str(output),
        "format": export_format,
        "model_version": model.version,
        "largest_difference": difference,
    }
    show(json, record, f"{output} is {model.title}, to within {difference:.1g} in a probability.")


def _format_from_suffix(output: Path) -> str:
    export_format = output.suffix.lower().removeprefix(".") or "folder"
    if export_format not in ("onnx", "pt2", "folder"):
        raise InputError(f"{output} ends in neither .onnx nor .pt2, so give --format.")
    return export_format


def _check_output_file(output: Path, export_format: str) -> None:
    """Refuse to overwrite anything but a file of the same format."""
    has_other_suffix = output.suffix.lower() != f".{export_format}"
    if output.is_dir() or (output.exists() and has_other_suffix):
        raise InputError(
            f"{output} exists and is not a .{export_format} file. Choose another output."
        )
    check_writable(output.parent)

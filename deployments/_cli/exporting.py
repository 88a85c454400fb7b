"""The command that writes a model as a file of its own."""

import sys
from contextlib import redirect_stdout
from typing import Any

from pixkiln.deployments._cli.flags import flags_from
from pixkiln.deployments._cli.output import Json, show
from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._config.documents import validate_model
from pixkiln.tasks._config.parameters import ExportParameters


@flags_from(ExportParameters)
def export(*, json: Json = False, **values: Any) -> None:
    """Write a model as ONNX, torch.export or a model folder, and check it against the original.

    Example:
      pixkiln export --model tiles --output tiles.onnx
    """
    params = validate_model(ExportParameters, values)

    from pixkiln.deployments._stack.connect import use_servers
    from pixkiln.tasks._models.references import check_model_target, resolve
    from pixkiln.tasks._storage.paths import check_writable, local_path

    target = local_path(params.output)
    suffix = target.suffix.lower().removeprefix(".")
    kind = params.format or suffix or "folder"
    if kind not in ("onnx", "pt2", "folder"):
        raise InputError(f"{target} ends in neither .onnx nor .pt2, so give --format.")
    if kind == "folder":
        check_model_target(target)
    elif target.is_dir() or (target.exists() and suffix != kind):
        raise InputError(f"{target} exists and is not a .{kind} file. Choose another output.")
    check_writable(target.parent)
    use_servers()
    with redirect_stdout(sys.stderr):
        model = resolve(params.model, params.weights)

        from pixkiln.tasks._models import exporting

        difference = exporting.export(model.folder, kind, target)
    record = {
        "output": str(target),
        "format": kind,
        "model_version": model.version,
        "largest_difference": difference,
    }
    show(json, record, f"{target} is {model.title}, to within {difference:.1g} in a probability.")

"""The `inspect` command, which shows a dataset as training would see it."""

from collections import Counter
from typing import TYPE_CHECKING, Any

from pixkiln.deployments.cli.options import Json, flags_from, format_columns, show
from pixkiln.tasks.config.documents import validate_model
from pixkiln.tasks.config.parameters import InspectParameters, TrainParameters
from pixkiln.tasks.runtime.text import format_list

if TYPE_CHECKING:
    from pixkiln.tasks.data.scan import DatasetScan

_MAX_COPIES_SHOWN = 3


@flags_from(InspectParameters)
def inspect(*, json: Json = False, **values: Any) -> None:
    """Show a dataset's classes, splits and problems, before you pay for a GPU.

    Example:
      pixkiln inspect ./tiles --manifest files.csv
    """
    params = validate_model(InspectParameters, values)
    scan = _scan_and_export(params)
    summary = _summarize(scan, params.max_skipped)
    summary["warnings"] = _warnings(scan, summary)
    totals = (
        f"{summary['listed']:,} files: {summary['used']:,} used, {summary['ignored']:,} ignored, "
        f"{len(summary['skipped']):,} skipped."
    )
    warnings = [f"Warning: {warning}" for warning in summary["warnings"]]
    errors = [f"Training would fail: {error}" for error in summary["errors"]]
    show(json, summary, *summary["understood"], *_class_table(summary), totals, *warnings, *errors)


def _scan_and_export(params: InspectParameters) -> "DatasetScan":
    # Imports numpy, Pillow and httpx.
    from pixkiln.tasks.config.settings import load_settings
    from pixkiln.tasks.data import manifest
    from pixkiln.tasks.data.formats.fetch import absolute_image_folder, fetch_source
    from pixkiln.tasks.data.leakage import leave_out_near_duplicates
    from pixkiln.tasks.data.scan import scan_dataset
    from pixkiln.tasks.planning.choice import RecipeChooser
    from pixkiln.tasks.storage.base import local_path
    from pixkiln.tasks.storage.outputs import check_output, writing_output

    settings = load_settings()
    csv_path = local_path(params.manifest) if params.manifest else None
    if csv_path:
        check_output(csv_path)
    source = fetch_source(params.dataset, settings)
    if params.image_folder:
        image_folder = absolute_image_folder(params.image_folder, params.dataset)
        params = params.model_copy(update={"image_folder": image_folder})
    # Decode at the size that a default run would use, so that training reuses the cached pixels.
    recipes = RecipeChooser(TrainParameters().model_spec(), settings)
    scan = scan_dataset(source, params.dataset_spec(), recipes.preprocessing, settings.limits)
    leave_out_near_duplicates(scan)
    if csv_path:
        with writing_output(csv_path) as draft:
            manifest.export_csv(draft.path, scan.entries)
    return scan


def _summarize(scan: "DatasetScan", max_skipped: float) -> dict[str, Any]:
    """The object that `--json` prints."""
    from pixkiln.tasks.data import checks, manifest  # Imports numpy.

    counts = checks.counts_by_class(scan)
    counts_by_split = {}
    for split in manifest.SPLITS:
        counts_by_split[split] = {name: counts[name][split] for name in scan.classes}

    duplicates = []
    label_conflicts = []
    for copies in checks.duplicates(scan):
        names = [entry.file.name for entry in copies]
        duplicates.append(names)
        if len({entry.label for entry in copies}) > 1:
            label_conflicts.append(names)

    statuses = Counter(entry.status for entry in scan.entries)
    skipped = [entry for entry in scan.entries if entry.status == "skipped"]
    return {
        "classes": scan.classes,
        "counts": counts_by_split,
        "listed": len(scan.entries),
        "used": statuses["used"],
        "ignored": statuses["ignored"],
        "skipped": [{"path": entry.file.name, "reason": entry.reason} for entry in skipped],
        "duplicates": duplicates,
        "label_conflicts": label_conflicts,
        "similar_classes": checks.similar_names(scan.classes),
        "few_held_out": checks.classes_with_few_test_images(counts),
        "masks": checks.likely_masks(scan),
        "errors": checks.too_many_bad(scan, max_skipped) + checks.cannot_train(scan),
        "digest": scan.digest,
        "multi_label": scan.multi_label,
        "value_range": scan.preprocessing.value_range,
        "understood": checks.describe(scan),
    }


def _warnings(scan: "DatasetScan", summary: dict[str, Any]) -> list[str]:
    from pixkiln.tasks.data import checks  # Imports numpy.

    warnings = checks.file_warnings(scan) + checks.class_warnings(scan)
    duplicates = summary["duplicates"]
    if duplicates:
        examples = format_list(" = ".join(names[:_MAX_COPIES_SHOWN]) for names in duplicates)
        warnings.append(f"{len(duplicates)} image(s) occur more than once: {examples}.")
    if summary["masks"]:
        masks = format_list(summary["masks"])
        warnings.append(
            f"These files look like segmentation masks: {masks}. To leave them out, use --exclude."
        )
    return warnings


def _class_table(summary: dict[str, Any]) -> list[str]:
    """The number of images, with a row for each class and a column for each split."""
    counts = summary["counts"]
    splits = list(counts)
    rows = [["class", *splits]]
    for name in summary["classes"]:
        rows.append([name, *(counts[split][name] for split in splits)])
    return format_columns(rows)

"""The command that shows a data set as training would see it."""

from collections import Counter
from typing import Any

from pixkiln.deployments._cli.flags import flags_from
from pixkiln.deployments._cli.output import Json, columns, show
from pixkiln.tasks._config.documents import validate_model
from pixkiln.tasks._config.parameters import InspectParameters, TrainParameters


@flags_from(InspectParameters)
def inspect(*, json: Json = False, **values: Any) -> None:
    """Show a data set's classes, splits and faults, before a GPU is paid for.

    Example:
      pixkiln inspect ./tiles --manifest files.csv
    """
    params = validate_model(InspectParameters, values)

    from pixkiln.tasks._config.settings import load_settings
    from pixkiln.tasks._datasets import checks, manifest
    from pixkiln.tasks._datasets.scan import scan_dataset
    from pixkiln.tasks._datasets.sources.fetch import fetch_source
    from pixkiln.tasks._models.choice import RecipeChooser
    from pixkiln.tasks._system.text import format_list

    settings = load_settings()
    csv = params.manifest and manifest.check_csv_target(params.manifest)
    found = scan_dataset(
        fetch_source(params.dataset, settings),
        params,
        RecipeChooser(TrainParameters(), settings).preprocessing,  # Training reuses these pixels.
        settings.limits,
    )
    if csv:
        manifest.export_csv(csv, found.entries)
    counts, copies = checks.counts_by_class(found), checks.duplicates(found)
    statuses = Counter(entry.status for entry in found.entries)
    skipped = [entry for entry in found.entries if entry.status == "skipped"]
    record: dict[str, Any] = {
        "classes": found.classes,
        "counts": {s: {name: counts[name][s] for name in counts} for s in manifest.SPLITS},
        "listed": len(found.entries),
        "used": statuses["used"],
        "ignored": statuses["ignored"],
        "skipped": [{"path": entry.file.name, "reason": entry.reason} for entry in skipped],
        "duplicates": [[entry.file.name for entry in same] for same in copies],
        "label_conflicts": [
            [entry.file.name for entry in same]
            for same in copies
            if len({entry.label for entry in same}) > 1
        ],
        "similar_classes": checks.similar_names(found.classes),
        "few_held_out": checks.few_held_out(counts),
        "masks": checks.likely_masks(found),
        "errors": checks.too_many_bad(found, params.max_skipped) + checks.cannot_train(found),
        "digest": manifest.version_digest(found.entries),
    }
    notes = checks.file_warnings(found) + checks.class_warnings(found)
    if copies:
        pairs = format_list(" = ".join(names[:3]) for names in record["duplicates"])
        notes.append(f"{len(copies)} image(s) occur more than once: {pairs}.")
    if masks := record["masks"]:
        notes.append(f"These look like masks; --exclude leaves them out: {format_list(masks)}.")
    show(
        json,
        record,
        *columns(
            [("class", *manifest.SPLITS), *((name, *counts[name].values()) for name in counts)]
        ),
        f"{record['listed']:,} files: {record['used']:,} used, {record['ignored']:,} ignored, "
        f"{len(skipped):,} skipped.",
        *(f"Warning: {note}" for note in notes),
        *(f"Training would fail: {error}" for error in record["errors"]),
    )

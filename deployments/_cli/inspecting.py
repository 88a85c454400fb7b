"""The command that shows a data set as training would see it."""

from collections import Counter
from typing import Any

from pixkiln.deployments._cli.flags import flags_from
from pixkiln.deployments._cli.output import Json, columns, show
from pixkiln.tasks._documents import validated
from pixkiln.tasks._parameters import InspectParameters, TrainParameters


@flags_from(InspectParameters)
def inspect(*, json: Json = False, **values: Any) -> None:
    """Show a data set's classes, splits and faults, before a GPU is paid for.

    Example:
      pixkiln inspect ./tiles --manifest files.csv
    """
    given = validated(InspectParameters, values)

    from pixkiln.tasks._datasets import findings, manifest
    from pixkiln.tasks._datasets.sources import fetch_source
    from pixkiln.tasks._datasets.survey import survey
    from pixkiln.tasks._models.choice import image_size
    from pixkiln.tasks._settings import load_settings

    settings = load_settings()
    csv = given.manifest and manifest.check_csv_target(given.manifest)
    found = survey(
        fetch_source(given.dataset, settings),
        given,
        lambda side: image_size(TrainParameters(), settings, side, None),  # Training reuses these.
        settings.limits,
    )
    if csv:
        manifest.export_csv(csv, found.entries)
    counts, copies = findings.counts_by_class(found), findings.duplicates(found)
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
        "similar_classes": findings.similar_names(found.classes),
        "few_held_out": findings.few_held_out(counts),
        "masks": findings.likely_masks(found),
        "errors": findings.too_many_bad(found, given.max_skipped) + findings.cannot_train(found),
        "digest": manifest.version_digest(found.entries),
    }
    notes = findings.file_warnings(found) + findings.class_warnings(found)
    if copies:
        pairs = findings.some(" = ".join(names[:3]) for names in record["duplicates"])
        notes.append(f"{len(copies)} image(s) occur more than once: {pairs}.")
    if masks := record["masks"]:
        notes.append(f"These look like masks; --exclude leaves them out: {findings.some(masks)}.")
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

"""A train run's report. Its first screen says whether the model is good, and was promoted."""

from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

import numpy as np

from pixkiln.model_zoo._card import read_card
from pixkiln.tasks._config.settings import Limits
from pixkiln.tasks._datasets import manifest
from pixkiln.tasks._datasets.prepared import Dataset, load_images
from pixkiln.tasks._inference.evaluation import ScoredImage, Scores
from pixkiln.tasks._launch.jobs import Job
from pixkiln.tasks._launch.results import read_result
from pixkiln.tasks._launch.usage import job_usage, read_curves
from pixkiln.tasks._models.gate import Verdict
from pixkiln.tasks._reports import scores as sections
from pixkiln.tasks._reports.pages import escape_markdown, picture, table
from pixkiln.tasks._tracking.address import tracking_uri, without_credentials
from pixkiln.tasks._tracking.version import ModelVersion

_MOST_MISTAKES, _MOST_SKIPPED = 12, 20


def report_title(version: ModelVersion, verdict: Verdict) -> str:
    outcome = "is the champion" if verdict.promoted else "was not promoted"
    return f"{version.name} version {version.number} {outcome}"


def training_page(
    job: Job,
    model: Path,
    data: Dataset,
    scores: Scores,
    answers: dict[bytes, ScoredImage],
    version: ModelVersion,
    verdict: Verdict,
    limits: Limits,
) -> list[str]:
    from pixkiln.tasks._reports import figures

    result = read_result(job.folder)
    entries = list(manifest.read_manifest(data.folder / manifest.MANIFEST_FILE))
    recipe = read_card(model).provenance["recipe"]
    spent = {
        "Training": f"{result.train_seconds:,.0f} s",
        "Epoch kept": f"{result.kept_epoch:.3g} of {recipe['epochs']:g}",
        **job_usage(job).formatted(),
    }
    curves = figures.learning_curves(read_curves(job), 1 / result.steps_per_epoch)
    return [
        f"# {escape_markdown(report_title(version, verdict))}",
        f"{escape_markdown(verdict.reason)} {_link(version)}",
        sections.headline(scores),
        *_beside_champion(version, verdict),
        picture("Learning curves", curves),
        table(list(spent), [list(spent.values())]),
        *sections.confusion_section(scores, list(answers.values())),
        *sections.class_section(scores),
        *sections.calibration_section(scores, list(answers.values())),
        *_mistakes(answers, entries, data, limits),
        "## Data",
        escape_markdown(
            f"{data.title}, at {data.preprocessing.size} px, for {recipe['network']} with the "
            f"recipe {recipe['name']}, in job {job.id}."
        ),
        table(
            [key.capitalize() for key in data.counts], [[f"{n:,}" for n in data.counts.values()]]
        ),
        *_skipped(entries),
    ]


def _link(version: ModelVersion) -> str:
    server = without_credentials(tracking_uri()).rstrip("/")
    if not server.startswith("http"):
        return f"In MLflow it is {escape_markdown(version.uri)}."
    address = f"{quote(server, ':/[]')}/#/models/{quote(version.name)}/versions/{version.number}"
    return f"[Open version {version.number} in MLflow]({address})"


def _beside_champion(version: ModelVersion, verdict: Verdict) -> list[str]:
    if not (c := verdict.comparison):
        return []
    gain = 100 * (c.candidate - c.champion), 100 * c.gain_low, 100 * c.gain_high
    header = (
        f"On {c.count:,} images new to both",
        f"Champion, version {c.champion_version}",
        f"Candidate, version {version.number}",
        "Gain in points (95% interval)",
    )
    row = (
        c.metric,
        f"{c.champion:.2%}",
        f"{c.candidate:.2%}",
        "{:+.2f} ({:+.2f} to {:+.2f})".format(*gain),
    )
    return [table(header, [row])]


def _mistakes(
    answers: dict[bytes, ScoredImage],
    entries: Iterable[manifest.Entry],
    data: Dataset,
    limits: Limits,
) -> list[str]:
    from pixkiln.tasks._reports.figures import thumbnail

    wrong = [digest for digest, found in answers.items() if found.label != found.predicted]
    wrong.sort(key=lambda digest: -answers[digest].confidence)
    names = {entry.digest: entry.file.name for entry in manifest.used(entries)}
    images, digests = load_images(data, ("test",), data.preprocessing, limits)
    rows = [
        (
            picture("Thumbnail", thumbnail(images.take(np.array([digests.index(digest)]))[0])),
            *((a := answers[digest]).label, a.predicted, f"{a.confidence:.1%}", names[digest]),
        )
        for digest in wrong[:_MOST_MISTAKES]
    ]
    listed = table(("Image", "Label", "Answer", "Confidence", "File"), rows)
    advice = "The images are as the model saw them. Some of their labels may be wrong."
    return ["## Most confident mistakes", *([advice, listed] if rows else ["There is none."])]


def _skipped(entries: Iterable[manifest.Entry]) -> list[str]:
    rows = [(entry.file.name, entry.reason) for entry in entries if entry.status == "skipped"]
    more = [f"The manifest has the other {len(rows) - _MOST_SKIPPED:,}."] * (
        len(rows) > _MOST_SKIPPED
    )
    return [table(("Skipped file", "Reason"), rows[:_MOST_SKIPPED]), *more] if rows else []

"""The steps that train a registered version again, and compare the weights."""

from dataclasses import dataclass

from pixkiln.model_zoo.job import TrainingPlan
from pixkiln.tasks.config.analysis_parameters import ReproduceParameters
from pixkiln.tasks.data.prepared import Dataset
from pixkiln.tasks.jobs.jobs import Job
from pixkiln.tasks.jobs.replay import read_machines
from pixkiln.tasks.orchestration.runs import publish_page
from pixkiln.tasks.orchestration.steps import log, step
from pixkiln.tasks.planning import reproduction
from pixkiln.tasks.planning.plan import describe_plan
from pixkiln.tasks.planning.reproduction import Original, Restored
from pixkiln.tasks.planning.request import Request
from pixkiln.tasks.reports.pages import bullet_list, escape_markdown
from pixkiln.tasks.runtime.text import format_list
from pixkiln.tasks.steps.training import TrainedModel, train_and_watch

_MAX_IMAGES_SHOWN = 100


@dataclass(frozen=True, kw_only=True)
class ReproduceResult:
    """Whether a version's weights came out again. If it is `skipped`, nothing was trained."""

    name: str
    version: int
    identical: bool
    weights_sha256: str | None
    """Of the new weights."""
    original_sha256: str
    missing_images: list[str]
    differences: list[str]
    """How the machine, the libraries or the code differ from those of the version."""
    reason: str
    skipped: bool
    job_id: str | None


@step
def read_original(params: ReproduceParameters) -> tuple[Original, Request]:
    """Read the version's record, and check the target."""
    original = Original(params)
    return original, reproduction.reproduction_request(original)


@step
def restore_dataset(original: Original) -> Restored:
    """Find the version's images by their content, and give them the labels and splits they had."""
    return reproduction.restore_data(original)


@step
def plan_reproduction(original: Original, request: Request, data: Dataset) -> TrainingPlan:
    """Take the version's recipe, and fetch the weights that it started from."""
    plan = reproduction.reproduction_plan(original, request, data)
    log.info(describe_plan(plan))
    if original.job.use_gpu and not plan.gpu:
        log.warning("It was trained on a GPU, and this target has none. The weights will differ.")
    return plan


@step
def train_again(
    original: Original, job: Job, request: Request, plan: TrainingPlan, data: Dataset
) -> TrainedModel:
    """Run the job, with the micro-batches that the version's job ended with."""
    job.record.batch_splits = max(job.record.batch_splits, original.job.batch_splits)
    return train_and_watch(job, request, plan, data, None)


@step
def report_reproduction(
    original: Original, restored: Restored, job: Job | None, trained: TrainedModel | None
) -> ReproduceResult:
    """Publish the page `reproduction`."""
    version, expected = original.version, original.card.weights_sha256
    identical = trained is not None and trained.weights_sha256 == expected
    differences = list(reproduction.differences(original, read_machines(job) if job else []))
    if trained is None:
        title = f"{version.uri} was not trained again."
        detail = (
            f"{len(restored.lost):,} of its training and validation images are gone: "
            f"{format_list(restored.lost)}. Put them back under any name, or set dataset to where "
            "they are now."
        )
    else:
        outcome = "are identical to" if identical else "differ from"
        title = f"The weights {outcome} those of {version.uri}."
        detail = _explain(original, restored, identical, differences)
    reason = f"{title} {detail}".strip()
    log.info(" ".join([reason, *differences]))

    blocks = [f"# {escape_markdown(title)}", escape_markdown(detail), bullet_list(differences)]
    if restored.gone:
        blocks += ["## Images that are gone", bullet_list(restored.gone[:_MAX_IMAGES_SHOWN])]
    publish_page("reproduction", *filter(None, blocks), description=escape_markdown(title))
    return ReproduceResult(
        name=version.name,
        version=version.number,
        identical=identical,
        weights_sha256=trained.weights_sha256 if trained else None,
        original_sha256=expected,
        missing_images=restored.gone,
        differences=differences,
        reason=reason,
        skipped=trained is None,
        job_id=job.id if job else None,
    )


def _explain(
    original: Original, restored: Restored, identical: bool, differences: list[str]
) -> str:
    sentences = []
    if restored.gone:
        sentences.append(
            f"{len(restored.gone):,} of its images are gone: {format_list(restored.gone)}. They "
            "are test images, or the cache still had their pixels."
        )
    if not identical and original.job.use_gpu:
        sentences.append("Training on a GPU is not deterministic.")
    elif not (identical or differences):
        sentences.append("No difference in the data, the machine or the libraries is known.")
    return " ".join(sentences)

"""Model selection: the record of what `auto` has tried, and which runs may try anything.

The record is kept in the folder of a run's first job, and then in the winner's model card.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter

from pixkiln.model_zoo.atomic import write_json
from pixkiln.model_zoo.card import CARD_FILE, ModelCard, check_version, read_card
from pixkiln.model_zoo.recipes import Recipe
from pixkiln.tasks.config.specs import ModelSpec
from pixkiln.tasks.data.prepared import Dataset
from pixkiln.tasks.jobs.jobs import Job, read_record
from pixkiln.tasks.planning.choice import SMALL_SIDE
from pixkiln.tasks.runtime.home import fingerprint

FORMAT_VERSION = 1
_FILE = "selection.json"
_PROVENANCE_KEY = "selection"

MIN_IMAGES = 100
"""Fewer held-out images could not tell two candidates apart."""
_MAX_CLASSES = 200
"""A trial's sample would have too few images of each."""
_THUMBNAILS_FROM_SCRATCH = 20_000
"""So many thumbnails train a small network well, in a fraction of a pretrained one's time."""
_KEYS_OF_ANY_RECIPE = {"seed", "precision", "metric", "balance", "accumulation"}
_MAX_GROWTH = 1.5


@dataclass(frozen=True, kw_only=True)
class HeldOutScore:
    accuracy: float
    brier: float
    """The mean squared error of the calibrated probabilities. Lower is better."""


@dataclass(kw_only=True)
class Candidate:
    recipe: Recipe
    """With its image size."""
    job_id: str
    state: Literal["running", "leads", "lost", "unsuitable", "failed"] = "running"
    is_stand_in: bool = False
    """Whether it is the first candidate again, on the sample that the others learn from."""
    images: int = 0
    """The held-out images that both scores are from."""
    score: HeldOutScore | None = None
    rival_score: HeldOutScore | None = None
    """Of the candidate that was leading before it."""
    seconds: float = 0.0
    gpu_hours: float = 0.0
    cost_usd: float | None = None
    note: str = ""
    """Why it failed, or does not suit the run."""


@dataclass(kw_only=True)
class Selection:
    question: str
    """A digest of all but the images that the answer depends on."""
    images: int
    """The training and validation images."""
    candidates: list[Candidate] = field(default_factory=list)
    is_good_enough: bool = False
    """Whether the first candidate left little to gain."""
    winner: Recipe | None = None
    """The leader's recipe, perhaps with more epochs. None until the selection has ended."""
    winner_job_id: str = ""

    @property
    def leader(self) -> Candidate:
        return next(each for each in reversed(self.candidates) if each.state == "leads")

    def trials_beside(self, job_id: str) -> list[Candidate]:
        """The other jobs that this job's run paid for. A run that took the last winner has none."""
        is_own = job_id == self.winner_job_id
        return [each for each in self.candidates if is_own and each.job_id != job_id]

    def holds_for(self, other: "Selection") -> bool:
        """Whether a later run can take this winner, and need not try the others again."""
        states = [each.state for each in self.candidates]
        is_complete = len(states) > 1 and "failed" not in states
        has_like_size = 1 / _MAX_GROWTH < other.images / self.images < _MAX_GROWTH
        return is_complete and has_like_size and self.question == other.question

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    def save(self, job: Job) -> None:
        write_json(job.folder / _FILE, self.to_json())

    def add_to_card(self, model: Path) -> None:
        stored = read_card(model).to_json()
        stored["provenance"][_PROVENANCE_KEY] = self.to_json()
        write_json(model / CARD_FILE, stored)


def new_selection(spec: ModelSpec, data: Dataset, *, gpu: bool) -> Selection | None:
    """None if the parameters or the dataset's size decide the recipe. So does a warm start."""
    images = data.counts["train"] + data.counts["val"]
    is_given = spec.model or spec.image_size or spec.weights
    is_tuned = spec.overrides.keys() - _KEYS_OF_ANY_RECIPE or spec.pretrained is not None
    if spec.recipe != "auto" or spec.strategy != "ddp" or is_given or is_tuned:
        return None
    if images < MIN_IMAGES or not data.counts["val"] or len(data.classes) > _MAX_CLASSES:
        return None
    if data.side <= SMALL_SIDE and images >= _THUMBNAILS_FROM_SCRATCH:
        return None
    settings = (spec.augment, spec.overrides, spec.time_limit_minutes, gpu)
    kind = (data.classes, data.multi_label, data.side.bit_length())
    return Selection(question=fingerprint(settings, kind), images=images)


def read_selection(job: Job) -> Selection | None:
    path = job.folder / _FILE
    advice = "Train again, with fresh set."
    return read_record(path, Selection, FORMAT_VERSION, advice) if path.exists() else None


def selection_in(card: ModelCard) -> Selection | None:
    stored: Mapping[str, Any] | None = card.provenance.get(_PROVENANCE_KEY)
    if not stored:
        return None
    check_version("model's selection", stored["format_version"], FORMAT_VERSION)
    return TypeAdapter(Selection).validate_python(stored)

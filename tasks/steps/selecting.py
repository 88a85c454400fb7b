"""The steps in which `auto` tries candidates. Each is an ordinary job, after the run's first."""

import time
from dataclasses import replace

from pixkiln.model_zoo.errors import CancelledError, InputError, PixkilnError
from pixkiln.model_zoo.job import MODEL_FOLDER, RESULT_FILE, TrainingPlan
from pixkiln.model_zoo.recipes import Recipe
from pixkiln.tasks.data import prepared
from pixkiln.tasks.data.prepared import Dataset
from pixkiln.tasks.jobs.claiming import discard_from_target, reopen
from pixkiln.tasks.jobs.housekeeping import discard_weights
from pixkiln.tasks.jobs.jobs import Job, read_job
from pixkiln.tasks.jobs.results import read_result
from pixkiln.tasks.jobs.usage import job_usage
from pixkiln.tasks.orchestration.steps import log, step
from pixkiln.tasks.planning.request import Request
from pixkiln.tasks.planning.resuming import plan_for_target
from pixkiln.tasks.planning.selection import Candidate, Selection, read_selection
from pixkiln.tasks.reports.selection import describe_candidate, describe_recipe
from pixkiln.tasks.steps.training import claim_job, train_and_watch
from pixkiln.tasks.tuning import starting
from pixkiln.tasks.tuning.candidates import MAX_TRIAL_IMAGES
from pixkiln.tasks.tuning.evidence import (
    Evidence,
    margin,
    note_trial_images,
    read_evidence,
    trial_splits,
)
from pixkiln.tasks.tuning.search import Training


@step
def start_selection(request: Request, data: Dataset) -> tuple[Request, Dataset]:
    """Let `auto` start from the model's last winner, or else try candidates after the first job."""
    return starting.first_candidate(request, data)


def select_model(job: Job, request: Request, plan: TrainingPlan, data: Dataset) -> Training | None:
    """Try to beat this trained job. Returns what to train in its place, or None if it stays."""
    stored = read_selection(job)
    is_done = job.record.state == "done"
    if request.selection is None or (is_done and not stored):
        return None
    selection = stored or request.selection
    if stored or selection.winner is None:  # This is the run's first job.
        race = _Race(job, Training(request, plan, data), selection)
        if selection.winner is None:
            try_candidates(race)
        if selection.winner_job_id != job.id:
            return race.winners_training()
    if not is_done:
        selection.add_to_card(job.folder / MODEL_FOLDER)
    return None


class _Race:
    """A selection under way. It is saved after each decision, so a resumed run repeats none."""

    def __init__(self, job: Job, first: Training, selection: Selection) -> None:
        self.selection = selection
        self._job = job
        self._first = first
        self._metric = first.plan.recipe.metric
        self._limits = first.request.settings.limits

    def run(self) -> None:
        selection = self.selection
        leader = self._leaders_evidence()
        if leader is None:
            self._end(selection.leader.recipe)
            return
        if selection.is_good_enough and not self._first.plan.time_limit_minutes:
            log.info(f"{describe_candidate(selection.leader)} That leaves little to gain.")
            self._end(selection.leader.recipe)
            return
        if len(selection.candidates) == 1:
            log.info(f"{describe_candidate(selection.leader)} Other candidates may do better.")
        self._problem = starting.problem_of(self._first.request, self._first.data)
        while candidate := self._next():
            leader = self._try(candidate, leader)
        self._end(self._finished_leader())
        log.info(f"The winner is {describe_recipe(self._winner())}.")

    def _finished_leader(self) -> Recipe:
        """The leader with the rest of the time. Too little of it would leave a model untrained."""
        leader, first = self.selection.leader, self.selection.candidates[0]
        seconds, can_pay = self._seconds_left(), self._can_afford_a_job()
        problem = self._problem.paced_by(leader.recipe, leader.seconds, is_first=leader is first)
        needs_training = not (leader is first or self._is_whole_job(leader.recipe))
        if leader.is_stand_in:
            leader.state, first.state = "lost", "leads"
        elif needs_training and not (can_pay and problem.can_finish(leader.recipe, seconds)):
            leader.state, first.state = "failed", "leads"
            leader.note = "Too little time or budget was left to train it in full."
            log.warning(f"The first candidate stays. {leader.note}")
        recipe = self.selection.leader.recipe
        return problem.winner(recipe, seconds) if can_pay else recipe

    def winners_training(self) -> Training:
        request, plan = self._plan(self._winner(), self.selection.winner_job_id)
        size, limits = plan.card.preprocessing.size, request.settings.limits
        return Training(request, plan, prepared.resized(self._first.data, size, limits))

    def _winner(self) -> Recipe:
        assert self.selection.winner
        return self.selection.winner

    def _leaders_evidence(self) -> Evidence | None:
        selection, (_, plan, data) = self.selection, self._first
        if selection.candidates and selection.leader.job_id != self._job.id:
            return self._evidence(selection.leader)
        evidence = read_evidence(self._job, data, self._metric, self._limits)
        if not selection.candidates:
            recipe = replace(plan.recipe, image_size=plan.card.preprocessing.size)
            first = Candidate(recipe=recipe, job_id=self._job.id, state="leads")
            if evidence:
                first.score, first.images = evidence.score, len(evidence.images)
                selection.is_good_enough = evidence.is_good_enough(is_probe=recipe.probe)
            _note_usage(first)
            selection.candidates.append(first)
        return evidence

    def _next(self) -> Candidate | None:
        tried = self.selection.candidates
        if tried[-1].state == "running":
            return tried[-1]
        recipe = self._problem.next_candidate(
            [each.recipe for each in tried],
            self.selection.leader.recipe,
            self._seconds_left(),
            is_good_enough=self.selection.is_good_enough,
        )
        if recipe is None or not self._can_afford_a_job(jobs=2):
            return None
        # The others learn from a sample, so they are compared with the first probe on that sample.
        first = tried[0].recipe
        is_stand_in = len(tried) == 1 and first.probe and not self._is_whole_job(first)
        recipe = replace(first, head_only=True) if is_stand_in else recipe
        job_id = self._job_id(f"trial-{len(tried) + 1}")
        tried.append(Candidate(recipe=recipe, job_id=job_id, is_stand_in=is_stand_in))
        self.selection.save(self._job)
        return tried[-1]

    def _try(self, candidate: Candidate, leader: Evidence) -> Evidence:
        """Returns the evidence of whichever leads afterwards."""
        log.info(f"Trying {describe_recipe(candidate.recipe)}.")
        loser, evidence = candidate, None
        try:
            evidence = self._run_trial(candidate, leader)
        except CancelledError:
            raise
        except PixkilnError as error:
            candidate.state = "unsuitable" if isinstance(error, InputError) else "failed"
            candidate.note = str(error).partition("\n")[0]
        if evidence:
            own, rival = evidence.among(leader.images), leader.among(evidence.images)
            candidate.images = len(own.images)
            candidate.score, candidate.rival_score = own.score, rival.score
            seconds = self._seconds_left()
            brier = self._problem.expected_brier(candidate.recipe, own.score.brier, seconds)
            to_beat = self._problem.expected_brier(
                self.selection.leader.recipe, rival.score.brier, seconds
            )
            if candidate.is_stand_in or brier + margin(own, rival) < to_beat:
                loser, leader = self.selection.leader, evidence
                candidate.state = "leads"
            loser.state = "lost"
        _note_usage(candidate)
        self.selection.save(self._job)
        (log.info if evidence else log.warning)(describe_candidate(candidate))
        self._discard(loser)
        return leader

    def _run_trial(self, candidate: Candidate, leader: Evidence) -> Evidence:
        data = self._first.data
        request, plan = self._plan(candidate.recipe, candidate.job_id)
        splits = None if self._is_whole_job(candidate.recipe) else trial_splits(data, leader)
        if splits:
            data = prepared.resplit(data, *splits)
        data = prepared.resized(data, plan.card.preprocessing.size, request.settings.limits)
        params = request.params.model_copy(update={"wandb_project": None})
        request = replace(request, params=params, search_run_id=self._job.record.mlflow_run_id)
        with claim_job(request, plan, data) as job:
            if splits:
                note_trial_images(job, *splits)
            train_and_watch(job, request, plan, data, None)
        evidence = self._evidence(candidate)
        if evidence is None or not len(evidence.among(leader.images).images):
            raise PixkilnError("No image could be held out to compare it on.")
        return evidence

    def _evidence(self, candidate: Candidate) -> Evidence | None:
        job = read_job(candidate.job_id)
        if job is None:
            raise PixkilnError(f"Job {candidate.job_id} is gone. To start over, set fresh.")
        return read_evidence(job, self._first.data, self._metric, self._limits)

    def _is_whole_job(self, trial: Recipe) -> bool:
        """A probe holds out each image in turn, so its trial can be the model itself."""
        return trial.probe and self.selection.images <= MAX_TRIAL_IMAGES

    def _end(self, winner: Recipe) -> None:
        selection, leader = self.selection, self.selection.leader
        if winner != leader.recipe:
            try:
                self._plan(winner, "")
            except InputError as error:  # Fine-tuning holds out too few images for a target recall.
                log.info(f"The leader is not trained further. {error}")
                winner = leader.recipe
        is_first = leader.job_id == self._job.id
        is_trained = winner == leader.recipe and (is_first or self._is_whole_job(winner))
        if is_trained and not is_first:
            reopen(leader.job_id)
        selection.winner = winner
        selection.winner_job_id = leader.job_id if is_trained else self._job_id("final")
        selection.save(self._job)
        for candidate in selection.candidates:
            if candidate.job_id != selection.winner_job_id:
                self._discard(candidate)

    def _plan(self, recipe: Recipe, job_id: str) -> tuple[Request, TrainingPlan]:
        """For all images. This decodes none."""
        assert recipe.image_size
        request, _, data = self._first
        params = request.params.model_copy(update={"job_id": job_id, "fresh": False})
        request = replace(request, params=params, selection=self.selection)
        request = request.with_budget(self._budget_left(without_job=job_id)).with_recipe(recipe)
        preprocessing = replace(data.preprocessing, size=recipe.image_size)
        plan = plan_for_target(request, replace(data, preprocessing=preprocessing))
        if job_id != self._job_id("final"):  # A trial runs to its end, which was planned to fit.
            plan = replace(plan, time_limit_minutes=None)
        return request, plan

    def _job_id(self, suffix: str) -> str:
        """With the key, a job that starts over does not find its earlier trials."""
        return f"{self._job.id}-{self._job.record.key[:4]}-{suffix}"

    def _seconds_left(self) -> float:
        request, tried = self._first.request, self.selection.candidates
        limit = request.params.time_limit_minutes
        if limit is None:
            ran = [each.recipe for each in tried if each.score and not each.is_stand_in]
            return self._problem.default_seconds_left(ran)
        in_earlier_runs = sum(each.seconds for each in tried)
        return 60 * limit - max(time.monotonic() - request.start_time, in_earlier_runs)

    def _budget_left(self, *, without_job: str = "") -> float:
        others = [each for each in self.selection.candidates if each.job_id != without_job]
        return self._first.request.budget - sum(each.cost_usd or 0 for each in others)

    def _can_afford_a_job(self, jobs: int = 1) -> bool:
        """A winner may train for twice as long as the dearest candidate did."""
        dearest = max(each.cost_usd or 0 for each in self.selection.candidates)
        return self._budget_left() > (jobs + 1) * dearest

    def _discard(self, candidate: Candidate) -> None:
        """The first job keeps its files, since a resumed run comes through it."""
        job = read_job(candidate.job_id)
        if job and job.id != self._job.id:
            discard_from_target(job)
            discard_weights(job)


@step
def try_candidates(race: _Race) -> None:
    """Train cheap candidates, compare each with the leader on held-out images, and keep one."""
    race.run()


def _note_usage(candidate: Candidate) -> None:
    job = read_job(candidate.job_id)
    if job and job.record.attempts:
        usage = job_usage(job)
        candidate.gpu_hours, candidate.cost_usd = usage.gpu_hours, usage.cost_usd
    if job and job.record.state != "failed" and (job.folder / RESULT_FILE).exists():
        candidate.seconds = read_result(job.folder).train_seconds

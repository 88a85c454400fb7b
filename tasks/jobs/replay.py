"""What a finished job's attempts did, as far as that decides the weights and no recipe says it."""

from importlib.metadata import version
from pathlib import Path

from pixkiln.model_zoo.events import Event, strip_control_characters
from pixkiln.model_zoo.job import JobSpec
from pixkiln.tasks.jobs.attempt_log import EventReader
from pixkiln.tasks.jobs.jobs import Job, read_job
from pixkiln.tasks.registry.training_record import JobFacts

_MAX_FACTS = 20
_MAX_FACT_LENGTH = 200


def job_facts(folder: Path, target: str) -> JobFacts:
    """Nothing is known of a job that an earlier release finished."""
    job = read_job(folder.name)
    machines = read_machines(job) if job else []
    if job is None or not machines:
        return JobFacts(target=target)
    spec = JobSpec.read(job.folder)
    events = _events(job)
    nodes = job.record.held.get(str(job.record.attempts), {}).get("nodes", 1)
    ranks = machines[-1].get("ranks", "")
    has_trained = any(event["kind"] == "start" for event in events)
    return JobFacts(
        target=target,
        use_gpu=spec.use_gpu,
        nodes=nodes,
        processes=max(1, int(ranks) // nodes) if ranks.isdecimal() else None,
        strategy=spec.strategy,
        zero_stage=spec.zero_stage,
        deepspeed_options=spec.deepspeed_options,
        batch_splits=job.record.batch_splits,
        planned_steps=_planned_steps(events),
        ran_out_of_time=spec.time_limit_seconds is not None and not has_trained,
        machines=machines,
    )


def read_machines(job: Job) -> list[dict[str, str]]:
    """Each different machine that an attempt had. The worker's Pillow has decoded the images."""
    machines = []
    for event in _events(job):
        if event["kind"] == "facts":
            facts = list(event["facts"].items())[:_MAX_FACTS]  # A rented node is not trusted.
            machine = {_plain(key): _plain(value) for key, value in facts}
            machine["Pillow"] = version("pillow")
            if machine not in machines:
                machines.append(machine)
    return machines


def _planned_steps(events: list[Event]) -> dict[str, int]:
    planned: dict[int, int] = {}
    for event in events:
        if event["kind"] == "start":  # What was planned after its checkpoint has had no effect.
            planned = {step: steps for step, steps in planned.items() if step < event["step"]}
        if event["kind"] in ("start", "plan") and event.get("step"):
            planned[event["step"]] = event["steps"]
    return {str(step): steps for step, steps in planned.items()}


def _events(job: Job) -> list[Event]:
    attempts = range(1, job.record.attempts + 1)
    return [event for attempt in attempts for event in EventReader(job.log(attempt)).read()]


def _plain(value: object) -> str:
    return strip_control_characters(str(value))[:_MAX_FACT_LENGTH]

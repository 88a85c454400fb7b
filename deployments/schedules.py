"""Cron schedules and time zones, and the schedule of train/retrain."""

from datetime import UTC, datetime
from typing import Any, get_args
from zoneinfo import available_timezones

from cronsim import CronSim, CronSimError
from prefect import get_client
from prefect.client.schemas.actions import DeploymentScheduleCreate, DeploymentUpdate
from prefect.client.schemas.objects import DeploymentSchedule
from prefect.client.schemas.schedules import CronSchedule
from pydantic import ValidationError

from pixkiln.model_zoo.errors import InputError, suggest
from pixkiln.model_zoo.recipes import Schedule
from pixkiln.tasks.config.command_line import LR_SCHEDULE_KEY
from pixkiln.tasks.orchestration.name_prefix import prefixed
from pixkiln.tasks.planning.naming import dataset_place
from pixkiln.tasks.storage.base import redact_url

_CRON_FIELDS = 5


def check_cron(cron: str) -> str:
    """Prefect alone accepts February 30, and reads a sixth field as seconds."""
    fields = cron.split()
    try:
        CronSchedule(cron=cron)
        if len(fields) == _CRON_FIELDS:
            CronSim(cron, datetime.now(UTC))
        if len(fields) <= _CRON_FIELDS:
            return " ".join(fields)
    except (ValidationError, CronSimError):
        pass
    message = (
        f'"{cron}" is not a cron expression. Give minute, hour, day, month and weekday, such as '
        '"0 3 * * 1" for Mondays at 03:00.'
    )
    if cron in get_args(Schedule):
        message += f" In models.toml, the learning rate's schedule is {LR_SCHEDULE_KEY}."
    raise InputError(message)


def check_timezone(name: str) -> str:
    zones = available_timezones() - {"localtime"}
    if name not in zones:
        hint = suggest(name, sorted(zones)) or ' Give one such as "Europe/Berlin".'
        raise InputError(f'"{name}" is not a time zone.{hint}')
    return name


def describe_schedule(schedule: object) -> str:
    """A user may have chosen another kind than cron in Prefect's UI."""
    if isinstance(schedule, CronSchedule):
        return f'"{schedule.cron}" ({schedule.timezone or "UTC"})'
    return str(schedule)


def retrain_deployment() -> str:
    return f"train/{prefixed('retrain')}"


def retraining_dataset() -> str:
    """Empty if train/retrain has none yet."""
    with get_client(sync_client=True) as client:
        parameters = client.read_deployment_by_name(retrain_deployment()).parameters
    return str(parameters.get("dataset") or "")


def schedule_retraining(dataset: str | None, cron: str | None, timezone: str | None) -> str:
    """Set what is given on train/retrain, and switch its schedule on. Returns that, in words."""
    name = retrain_deployment()
    with get_client(sync_client=True) as client:
        deployment = client.read_deployment_by_name(name)
        existing = _retraining_schedule(deployment.schedules)
        schedule = existing.schedule if existing else None
        if cron:
            schedule = CronSchedule(cron=cron, timezone=getattr(schedule, "timezone", None))
        if schedule is None:
            raise InputError(f"{name} has no schedule: give --schedule too.")
        if timezone:
            schedule = schedule.model_copy(update={"timezone": timezone})

        if dataset:
            _check_keeps_its_name(name, deployment.parameters, dataset)
            parameters = deployment.parameters | {"dataset": dataset}
            client.update_deployment(deployment.id, DeploymentUpdate(parameters=parameters))
        elif not deployment.parameters.get("dataset"):
            raise InputError(f"{name} has no dataset yet: give --retrain-dataset too.")

        if existing:
            client.update_deployment_schedule(
                deployment.id, existing.id, active=True, schedule=schedule
            )
        else:
            new_schedule = DeploymentScheduleCreate(schedule=schedule)
            client.create_deployment_schedules(deployment.id, [new_schedule])
    return describe_schedule(schedule)


def _check_keeps_its_name(deployment: str, stored: dict[str, Any], dataset: str) -> None:
    """A name that was stored for one dataset must not pass to another unseen."""
    model, earlier = stored.get("name"), stored.get("dataset")
    if model and earlier and dataset_place(earlier) != dataset_place(dataset):
        raise InputError(
            f'{deployment} registers its model as "{model}", a name that was chosen for '
            f"{redact_url(earlier)}. Its dataset was not changed. Edit the deployment in "
            "Prefect's UI, and set both dataset and name there."
        )


def _retraining_schedule(schedules: list[DeploymentSchedule]) -> DeploymentSchedule | None:
    """The schedule that pixkiln created, or the first one if the user has deleted that."""
    for schedule in schedules:
        if schedule.slug == "retrain":
            return schedule
    return schedules[0] if schedules else None

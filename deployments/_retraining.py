"""The dataset and the schedule of the deployment train/retrain."""

from typing import Any

from prefect import get_client
from prefect.client.schemas.actions import DeploymentScheduleCreate, DeploymentUpdate
from prefect.client.schemas.objects import DeploymentSchedule
from prefect.client.schemas.schedules import CronSchedule
from pydantic import ValidationError

from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._prefect.name_prefix import prefixed
from pixkiln.tasks._preflight.naming import dataset_place
from pixkiln.tasks._storage.paths import redact_url


def retrain_deployment() -> str:
    return f"train/{prefixed('retrain')}"


def parse_cron(cron: str) -> CronSchedule:
    try:
        return CronSchedule(cron=cron)
    except ValidationError:
        raise InputError(f'"{cron}" is not a cron expression, such as "0 3 * * 1".') from None


def retraining_dataset() -> str:
    """Empty if train/retrain has none yet."""
    with get_client(sync_client=True) as client:
        parameters = client.read_deployment_by_name(retrain_deployment()).parameters
    return str(parameters.get("dataset") or "")


def schedule_retraining(dataset: str | None, cron: CronSchedule | None) -> str:
    """Set the dataset of train/retrain, its schedule or both, and switch the schedule on.

    Returns a description of the schedule that is now active.
    """
    name = retrain_deployment()
    with get_client(sync_client=True) as client:
        deployment = client.read_deployment_by_name(name)
        if dataset:
            _check_keeps_its_name(name, deployment.parameters, dataset)
            parameters = deployment.parameters | {"dataset": dataset}
            client.update_deployment(deployment.id, DeploymentUpdate(parameters=parameters))
        elif not deployment.parameters.get("dataset"):
            raise InputError(f"{name} has no dataset yet: give --retrain-dataset too.")

        if not deployment.schedules:
            if cron is None:
                raise InputError(f"{name} has no schedule: give --cron too.")
            new_schedule = DeploymentScheduleCreate(schedule=cron)
            client.create_deployment_schedules(deployment.id, [new_schedule])
            return cron.cron

        existing = _retraining_schedule(deployment.schedules)
        schedule = existing.schedule
        if cron:
            cron.timezone = getattr(existing.schedule, "timezone", None)
            schedule = cron
        client.update_deployment_schedule(
            deployment.id, existing.id, active=True, schedule=schedule
        )
        # The user may have replaced the cron schedule with another kind in Prefect's UI.
        return schedule.cron if isinstance(schedule, CronSchedule) else str(schedule)


def _check_keeps_its_name(deployment: str, stored: dict[str, Any], dataset: str) -> None:
    """A name that was stored for one dataset must not pass to another unseen."""
    model, earlier = stored.get("name"), stored.get("dataset")
    if model and earlier and dataset_place(earlier) != dataset_place(dataset):
        raise InputError(
            f'{deployment} registers its model as "{model}", a name that was chosen for '
            f"{redact_url(earlier)}. Its dataset was not changed. Edit the deployment in "
            "Prefect's UI, and set both dataset and name there."
        )


def _retraining_schedule(schedules: list[DeploymentSchedule]) -> DeploymentSchedule:
    """The schedule that pixkiln created, or the first one if the user has deleted that."""
    for schedule in schedules:
        if schedule.slug == "retrain":
            return schedule
    return schedules[0]

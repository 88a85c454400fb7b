"""Making a Prefect server match a file of models.

The file decides a deployment's parameters and schedule. Its work pool, job variables and tags, and
whether it is paused, stay as a person has set them.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import DeploymentSchedule, WorkQueue
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectNotFound

from pixkiln.deployments.models_file import (
    PROJECT_PREFIX,
    ModelDeployment,
    ModelsFile,
    ScheduleKeys,
)
from pixkiln.deployments.register import code_fields, read_specs, update_queue
from pixkiln.deployments.schedules import describe_schedule
from pixkiln.tasks.config.command_line import LR_SCHEDULE_KEY, toml_value
from pixkiln.tasks.orchestration.deployments import (
    MODEL_LABEL,
    every_deployment,
    flow_name,
    model_of,
)
from pixkiln.tasks.orchestration.label_events import register_retraining_automation
from pixkiln.tasks.orchestration.name_prefix import PREFIX_VARIABLE, prefixed
from pixkiln.tasks.runtime.failures import mask_passwords
from pixkiln.tasks.runtime.text import format_list

_SOURCE_LABEL = "pixkiln.source"
_SLUG = "models-file"
_TEMPLATES = {"train": "retrain", "predict": "folder"}
"""For each flow, the built-in deployment whose pool and job variables a new one starts with."""

Action = Literal["create", "update", "keep", "delete"]


@dataclass(frozen=True, kw_only=True)
class Change:
    deployment: str
    action: Action
    details: list[str] = field(default_factory=list)
    wanted: ModelDeployment | None = None
    existing: DeploymentResponse | None = None


class ModelSync:
    """Compares the file with the server, and writes nothing before `apply`."""

    def __init__(self, client: SyncPrefectClient, file: ModelsFile) -> None:
        self._client = client
        self._file = file
        self._specs = read_specs()
        self._on_server = every_deployment(client)
        self.warnings: list[str] = []

        ours = {f"{flow_name(d)}/{d.name}": d for d in self._on_server if model_of(d)}
        self.changes = [self._compare(each, ours.pop(each.name, None)) for each in file.deployments]
        taken_from = {_source(change.existing) for change in self.changes if change.existing}
        for name, existing in sorted(ours.items()):
            source = _source(existing)
            if source == file.source:
                self.changes.append(Change(deployment=name, action="delete", existing=existing))
            elif source in taken_from:
                self.warnings.append(
                    f"{name} is from {source}, so it stays. If this file replaces that one, delete "
                    "the deployment in Prefect's UI. Set project, so that a file may move."
                )

        handled = {change.existing.id for change in self.changes if change.existing}
        of_other_files = {
            f"{flow_name(each)}/{each.name}": each.parameters
            for each in self._on_server
            if MODEL_LABEL in (each.labels or {}) and each.id not in handled
        }
        for wanted in file.deployments:
            file.check_output(wanted, of_other_files)
        file.raise_mistakes()

    def apply(self) -> None:
        """Call `register_all` first. After an interruption, the next call does the rest."""
        if any(getattr(each.keys, "retrain_after_labels", None) for each in self._file.deployments):
            register_retraining_automation(self._client)
        for change in self.changes:
            if change.wanted and change.action != "keep":
                self._write(change.wanted, change.existing)
            elif change.existing and change.action == "delete":
                self._delete(change.existing)

    def _compare(self, wanted: ModelDeployment, existing: DeploymentResponse | None) -> Change:
        for clash in self._clashes(wanted, existing):
            self._file.add_mistake(wanted.key, clash)
        schedule = _cron_schedule(wanted.keys)
        when = describe_schedule(schedule) if schedule else "none"
        if not existing:
            details = [f"schedule: {when}"]
            return Change(deployment=wanted.name, action="create", details=details, wanted=wanted)

        details = list(_differences(existing.parameters, wanted.parameters))
        details += _differences(_own_labels(existing), self._labels(wanted))
        schedules = [(each.schedule, each.parameters or {}) for each in existing.schedules]
        if schedules != ([(schedule, {})] if schedule else []):
            before = " and ".join(map(_describe_stored, existing.schedules)) or "none"
            details.append(f"schedule: {before} -> {when}")
        pool, queue = self._place(wanted, existing)
        if queue == _queue_name(wanted.flow, wanted.model):
            stored = self._read_queue(pool, queue)
            if not stored or stored.concurrency_limit != 1:
                details.append(f"the work queue {queue} takes one run at a time again")
        if schedule and (existing.paused or not _is_active(existing)):
            self.warnings.append(f"{wanted.name} stays paused. Switch it on in Prefect's UI.")
        return Change(
            deployment=wanted.name,
            action="update" if details else "keep",
            details=details,
            wanted=wanted,
            existing=existing,
        )

    def _clashes(
        self, wanted: ModelDeployment, existing: DeploymentResponse | None
    ) -> Iterator[str]:
        if existing:
            source = _source(existing)
            if source != self._file.source and source.startswith(PROJECT_PREFIX):
                yield (
                    f"{wanted.name} belongs to the {source}. Remove it from that file and deploy "
                    "that first, or give this model another name."
                )
            return
        remedy = f"Give the model another name, or set {PREFIX_VARIABLE}."
        try:
            self._client.read_deployment_by_name(wanted.name)
        except ObjectNotFound:
            pool, queue = self._place(wanted, None)
            if others := [each.name for each in self._on_queue(pool, queue)]:
                yield f"The work queue {queue} is used by {format_list(others)}. {remedy}"
        else:
            yield f"{wanted.name} exists, and deploy --models did not make it. {remedy}"

    def _labels(self, wanted: ModelDeployment) -> dict[str, Any]:
        keys = wanted.keys.model_dump(exclude=set(ScheduleKeys.model_fields), exclude_none=True)
        labels = {f"pixkiln.{key}": value for key, value in keys.items()}
        return labels | {MODEL_LABEL: wanted.model, _SOURCE_LABEL: self._file.source}

    def _place(
        self, wanted: ModelDeployment, existing: DeploymentResponse | None
    ) -> tuple[str, str]:
        """The work pool and the work queue."""
        queue = _queue_name(wanted.flow, wanted.model)
        if existing and existing.work_pool_name:
            return existing.work_pool_name, existing.work_queue_name or queue
        return self._specs[_template_name(wanted.flow)]["work_pool"]["name"], queue

    def _on_queue(self, pool: str | None, queue: str | None) -> list[DeploymentResponse]:
        return [
            d for d in self._on_server if (d.work_pool_name, d.work_queue_name) == (pool, queue)
        ]

    def _read_queue(self, pool: str, queue: str) -> WorkQueue | None:
        try:
            return self._client.read_work_queue_by_name(queue, pool)
        except ObjectNotFound:
            return None

    def _write(self, wanted: ModelDeployment, existing: DeploymentResponse | None) -> None:
        """One request creates or replaces the deployment, with its schedule and its labels."""
        client = self._client
        pool, queue = self._place(wanted, existing)
        if queue == _queue_name(wanted.flow, wanted.model):  # `prefect.yaml` says why a queue.
            if self._read_queue(pool, queue):
                update_queue(client, pool, queue, concurrency_limit=1)
            else:
                client.create_work_queue(queue, concurrency_limit=1, work_pool_name=pool)

        template = client.read_deployment_by_name(_template_name(wanted.flow))
        spec = self._specs[_template_name(wanted.flow)]
        job_variables = dict(spec["work_pool"]["job_variables"])
        if template.work_pool_name == pool and "command" in (template.job_variables or {}):
            job_variables["command"] = (template.job_variables or {})["command"]
        schedules = []
        if schedule := _cron_schedule(wanted.keys):
            active = _is_active(existing) if existing else True
            schedules = [{"slug": _SLUG, "schedule": schedule.model_dump(), "active": active}]
        body = {
            "name": prefixed(wanted.model),
            "flow_id": str(template.flow_id),
            "description": "Made by pixkiln deploy --models. Change its parameters and its "
            "schedule in that file, because the next deploy replaces them.",
            "parameters": wanted.parameters,
            "schedules": schedules,
            "labels": self._labels(wanted),
            "tags": existing.tags if existing else spec["tags"],
            "paused": bool(existing and existing.paused),
            "job_variables": existing.job_variables if existing else job_variables,
            "work_pool_name": pool,
            "work_queue_name": queue,
            "enforce_parameter_schema": True,
            **code_fields(spec["entrypoint"]),
        }
        client.request("POST", "/deployments/", json=body)  # Prefect's own method sets no labels.

    def _delete(self, existing: DeploymentResponse) -> None:
        self._client.delete_deployment(existing.id)
        pool, queue = existing.work_pool_name, existing.work_queue_name
        is_own = queue == _queue_name(flow_name(existing), str(model_of(existing)))
        if is_own and existing.work_queue_id and len(self._on_queue(pool, queue)) == 1:
            self._client.delete_work_queue_by_id(existing.work_queue_id)


def _template_name(flow: str) -> str:
    return f"{flow}/{prefixed(_TEMPLATES[flow])}"


def _queue_name(flow: str, model: str) -> str:
    return prefixed(f"{flow}-{model}")


def _source(existing: DeploymentResponse) -> str:
    return str(_own_labels(existing).get(_SOURCE_LABEL))


def _own_labels(existing: DeploymentResponse) -> dict[str, Any]:
    labels = existing.labels or {}
    return {key: value for key, value in labels.items() if key.startswith("pixkiln.")}


def _cron_schedule(keys: ScheduleKeys) -> CronSchedule | None:
    return CronSchedule(cron=keys.schedule, timezone=keys.timezone) if keys.schedule else None


def _is_active(existing: DeploymentResponse) -> bool:
    """False if a person has switched the file's schedule off."""
    own = [each for each in existing.schedules if each.slug == _SLUG] or existing.schedules
    return not own or any(each.active for each in own)


def _describe_stored(stored: DeploymentSchedule) -> str:
    overrides = " with parameters of its own" if stored.parameters else ""
    return describe_schedule(stored.schedule) + overrides


def _differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
    for key in sorted(before.keys() | after.keys()):
        if before.get(key) != after.get(key):
            name = {"schedule": LR_SCHEDULE_KEY}.get(key, key.removeprefix("pixkiln."))
            old, new = (
                toml_value(side[key]) if key in side else "unset" for side in (before, after)
            )
            yield mask_passwords(f"{name}: {old} -> {new}")

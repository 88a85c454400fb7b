"""Starting a model's retraining once enough labels have been added.

Prefect's automations count events, and one event may stand for any number of labels. So whoever
adds labels counts them, and sends one event when they are enough. One automation serves all models.
"""

import logging

import httpx
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.responses import DeploymentResponse
from prefect.events.actions import RunDeployment
from prefect.events.schemas.automations import AutomationCore, EventTrigger
from prefect.events.schemas.events import Event, RelatedResource, Resource

from pixkiln.tasks.labels.store import LabelStore
from pixkiln.tasks.labels.training import last_batch_trained_on
from pixkiln.tasks.orchestration.client import call_prefect
from pixkiln.tasks.orchestration.deployments import model_deployments
from pixkiln.tasks.registry.registry import Registry

log = logging.getLogger(__name__)

_EVENT = "pixkiln.model.labelled"
_AUTOMATION_NAME = "pixkiln: retrain after labels"
_THRESHOLD_LABEL = "pixkiln.retrain_after_labels"
_REQUESTED_TAG = "pixkiln.retraining_requested"
"""On the store's run: the number of the last batch that has counted towards a retraining."""


def register_retraining_automation(client: SyncPrefectClient) -> None:
    """One that a person has switched off stays off."""
    if not client.read_automations_by_name(_AUTOMATION_NAME):
        trigger = EventTrigger(expect={_EVENT}, for_each={"prefect.resource.id"})
        action = RunDeployment.model_validate({"source": "inferred"})
        automation = AutomationCore(name=_AUTOMATION_NAME, trigger=trigger, actions=[action])
        client.create_automation(automation)


def announce_labels(name: str) -> None:
    """The labels are stored by now, so an outage is no failure. Any later call makes up for it."""
    try:
        deployment = call_prefect(model_deployments).get(name, {}).get("train")
        threshold = (deployment.labels or {}).get(_THRESHOLD_LABEL) if deployment else None
        if deployment and threshold:
            _request_if_due(name, deployment, int(threshold))
    except httpx.HTTPError as error:
        log.warning(
            f"The labels are stored, but Prefect does not answer ({error}). To let them start a "
            "retraining, add them again later."
        )


def _request_if_due(name: str, deployment: DeploymentResponse, threshold: int) -> None:
    store = LabelStore(name)
    with Registry().lock(name):  # Two writers at once must not both ask.
        history = store.read()
        requested = int(store.run.tags().get(_REQUESTED_TAG, 0))
        count = history.count_since(max(requested, last_batch_trained_on(name)))
        if count < threshold:
            log.info(f"{count:,} of the {threshold:,} labels for the next retraining are there.")
        elif deployment.paused:
            log.warning(f"train/{deployment.name} is paused, so {count:,} new labels wait.")
        else:
            _send_event(name, deployment, count)
            store.run.set_tag(_REQUESTED_TAG, str(history.last_number))
            log.info(f"{count:,} labels are new, so train/{deployment.name} starts.")


def _send_event(name: str, deployment: DeploymentResponse, count: int) -> None:
    """Unlike `emit_event`, this fails if the event is lost, and relates it to one deployment."""
    related = {
        "prefect.resource.id": f"prefect.deployment.{deployment.id}",
        "prefect.resource.role": "deployment",
    }
    champion = Registry().find(name, "champion")
    version = str(champion.number) if champion else ""
    event = Event(
        event=_EVENT,
        resource=Resource(
            {"prefect.resource.id": f"pixkiln.model.{name}", "prefect.resource.name": name}
        ),
        related=[RelatedResource(related)],
        payload={"name": name, "version": version, "reason": f"{count:,} labels are new."},
    )
    body = [event.model_dump(mode="json")]
    call_prefect(lambda client: client.request("POST", "/events", json=body))

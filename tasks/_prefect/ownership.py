"""Telling pixkiln's deployments from others that have the same name."""

from prefect.client.schemas.responses import DeploymentResponse

from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.tasks._prefect.client import call_prefect
from pixkiln.tasks._prefect.name_prefix import prefixed


def is_ours(deployment: DeploymentResponse) -> bool:
    """Users may edit a deployment's tags and description, but it keeps running pixkiln's flow."""
    return (deployment.entrypoint or "").startswith("pixkiln.flows.")


def read_own_deployment(flow: str, name: str) -> DeploymentResponse:
    """`name` is the deployment's name in `prefect.yaml`."""
    full_name = f"{flow}/{prefixed(name)}"
    deployment = call_prefect(lambda client: client.read_deployment_by_name(full_name))
    if not is_ours(deployment):
        raise PixkilnError(f"The deployment {full_name} is not pixkiln's.")
    return deployment

"""Merging the user's pod template into the Job, by Kubernetes' own strategic merge patch."""

from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._config.targets.kubernetes import KubernetesTarget
from pixkiln.tasks._config.targets.pod_template import normalise_template
from pixkiln.tasks._launch.backends.kubernetes.kubectl import Kubectl
from pixkiln.tasks._launch.backends.kubernetes.manifests import ATTEMPT_LABEL, Manifest


def with_user_template(job: Manifest, target: KubernetesTarget, kubectl: Kubectl) -> Manifest:
    """The user's values win, except for the few without which an attempt cannot run."""
    assert isinstance(target.pod_template, dict), "the settings read a template's file"
    merged = job
    for template in (_template_in_pod(target), target.pod_template):
        if template:
            merged = kubectl.merge(merged, _job_patch(template))
    if merged is job:
        return job
    return kubectl.merge(merged, _job_patch(_essentials(job["spec"]["template"])))


def _template_in_pod(target: KubernetesTarget) -> Manifest:
    """The two lists of `pod` that must be merged with pixkiln's. Its other keys are simply set."""
    lists = {key: target.pod[key] for key in ("containers", "volumes") if key in target.pod}
    try:
        return normalise_template({"spec": lists})
    except ValueError as error:
        raise InputError(f"The target's pod is not valid: {error}.") from None


def _job_patch(template: Manifest) -> Manifest:
    """The Job gets the labels too, because a queue such as Kueue looks for its label there."""
    labels = template.get("metadata", {}).get("labels", {})
    return {"metadata": {"labels": labels}, "spec": {"template": template}}


def _essentials(template: Manifest) -> Manifest:
    spec = template["spec"]
    (container,) = spec["containers"]
    return {
        "metadata": {"labels": {ATTEMPT_LABEL: template["metadata"]["labels"][ATTEMPT_LABEL]}},
        "spec": {
            "restartPolicy": spec["restartPolicy"],
            "subdomain": spec["subdomain"],
            "containers": [{"name": container["name"], "command": container["command"]}],
        },
    }

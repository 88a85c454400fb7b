"""Checking the form of a Kubernetes target's `pod_template`. The API server checks its fields."""

from typing import Any

CONTAINER_NAME = "trainer"


def normalise_template(template: dict[str, Any]) -> dict[str, Any]:
    """Reduce a Pod, a PodTemplate or a bare template to its `metadata` and `spec`."""
    if template.get("kind") == "PodTemplate":
        template = _table(template, "template")
    unknown = sorted(template.keys() - {"apiVersion", "kind", "metadata", "spec"})
    if unknown:
        raise ValueError(f"its keys must be metadata and spec, but it has {unknown[0]}")
    if template.get("kind", "Pod") != "Pod":
        raise ValueError(f"it must describe a Pod, and not a {template['kind']}")

    metadata = _table(template, "metadata")
    kept_metadata = {
        key: _table(metadata, key) for key in ("labels", "annotations") if metadata.get(key)
    }
    spec = dict(_table(template, "spec"))
    if "containers" in spec:
        spec["containers"] = _named_containers(spec["containers"])
    parts = {"metadata": kept_metadata, "spec": spec}
    return {key: part for key, part in parts.items() if part}


def _table(parent: dict[str, Any], key: str) -> dict[str, Any]:
    table = parent.get(key) or {}
    if not isinstance(table, dict):
        raise ValueError(f"its {key} must be a table")
    return table


def _named_containers(containers: Any) -> list[dict[str, Any]]:
    """Kubernetes merges containers by name. A second one would keep the pod from ending."""
    is_list_of_tables = isinstance(containers, list) and all(
        isinstance(container, dict) for container in containers
    )
    if not is_list_of_tables:
        raise ValueError("its containers must be a list of tables")
    named = [{"name": CONTAINER_NAME} | container for container in containers]
    if len(named) > 1 or any(container["name"] != CONTAINER_NAME for container in named):
        raise ValueError(
            f'it may have one container, whose name must be "{CONTAINER_NAME}" or unset. Put a '
            'sidecar in initContainers, with restartPolicy = "Always"'
        )
    return named

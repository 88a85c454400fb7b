"""A Kubernetes cluster, with or without Run:ai's scheduler, and its `pod_template`.

Only the template's form is checked here. The API server checks its fields.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from pixkiln.tasks.config.targets.base import EnvVarName, RemoteTarget, SettingsTable, SingleLine

CONTAINER_NAME = "trainer"

ResourceName = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$")]
Quantity = Annotated[str, Field(pattern=r"^\d+(\.\d+)?(m|k|[KMGT]i|[MGT])?$")]
GpuMemory = Annotated[str, Field(pattern=r"^[1-9]\d*(\.\d+)?[MG]i?$")]
PodPath = Annotated[str, Field(pattern=r"^/[^\n\r\x00]*$")]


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


class Volume(SettingsTable):
    claim: ResourceName
    path: PodPath
    read_only: bool = False


class SecretKey(SettingsTable):
    name: ResourceName
    key: SingleLine


class KubernetesTarget(RemoteTarget):
    kind: Literal["kubernetes"] = "kubernetes"
    image: SingleLine
    """A container image with bash, Python, torch and torchvision."""
    folder: SingleLine
    """Where job files are staged: an `s3://` prefix, or the worker's mount path of `claim`."""
    claim: ResourceName | None = None
    """The volume claim that the worker and the pods share, if `folder` is a path."""
    s3_endpoint: SingleLine | None = None
    """The S3 endpoint for the pods, if it differs from the worker's."""
    context: SingleLine | None = None
    """kubectl's context; by default its current one."""
    namespace: ResourceName | None = None
    """By default the context's namespace, or with Run:ai `runai-PROJECT`."""
    nodes: int = Field(default=1, ge=1)
    """Number of pods. A run can override it."""
    gpus: int = Field(default=1, ge=0)
    """GPUs for each pod."""
    cpu: Quantity | None = None
    """Cores to request for each pod."""
    memory: Quantity | None = None
    """Each pod's memory request and limit, such as `32Gi`."""
    shared_memory: Quantity = "2Gi"
    """The size of `/dev/shm`, which counts toward `memory`."""
    volumes: list[Volume] = []
    """Extra volume claims to mount: `{claim = "...", path = "...", read_only = false}`."""
    secrets: dict[EnvVarName, SecretKey] = {}
    """Environment variables from Kubernetes Secrets: `NAME = {name = "...", key = "..."}`."""
    working_dir: PodPath | None = None
    """The container's working directory, in which `setup` runs."""
    node_selector: dict[str, str] = {}
    """Labels that a node must have."""
    tolerations: list[dict[str, str | int]] = []
    """Tolerations, as in a pod's manifest."""
    pod: dict[str, Any] = {}
    """Extra keys for the pod's `spec`, such as `imagePullSecrets` or `securityContext`."""
    pod_template: dict[str, JsonValue] | SingleLine = {}
    """A pod's `metadata` and `spec`, or a YAML file that has them, to merge into pixkiln's pod."""
    max_hours: float = Field(default=72, gt=0, le=168)
    """The Job's deadline, which includes the time in which its pods are pending."""
    start_seconds: float = Field(default=900, gt=0)
    """How long to wait for a pod that cannot start, or for all pods once the first has started."""
    scheduler: Literal["runai", "kai"] | None = None
    """Run:ai's scheduler, or KAI, its open-source version."""
    project: ResourceName | None = None
    """Run:ai's project, or KAI's queue."""
    gpu_fraction: float | None = Field(default=None, gt=0, lt=1)
    """The fraction of each GPU to request."""
    gpu_memory: GpuMemory | None = None
    """Instead of a fraction: the memory to request of each GPU, such as `8G` or `8Gi`."""
    gang: bool = True
    """Gang scheduling: ask Run:ai or KAI to start all of the pods together."""

    @field_validator("pod_template")
    @classmethod
    def _normalise_template(cls, template: dict[str, Any] | str) -> dict[str, Any] | str:
        return template if isinstance(template, str) else normalise_template(template)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        in_bucket = self.folder.startswith("s3://")
        is_valid_bucket = in_bucket and not self.claim
        is_valid_volume = self.folder.startswith("/") and self.claim
        if not (is_valid_bucket or is_valid_volume):
            raise ValueError("give folder as an s3:// prefix, or as an absolute path with claim.")
        if bool(self.scheduler) != bool(self.project):
            raise ValueError("give both scheduler and project, or neither.")
        if self.gpu_fraction and self.gpu_memory:
            raise ValueError("give either gpu_fraction or gpu_memory.")
        if self.shares_gpus and not (self.scheduler and self.gpus):
            key = "gpu_fraction" if self.gpu_fraction else "gpu_memory"
            raise ValueError(f"{key} needs a scheduler, and gpus of 1 or more.")
        return self

    @property
    def shares_gpus(self) -> bool:
        return bool(self.gpu_fraction or self.gpu_memory)

    @property
    def chosen_namespace(self) -> str | None:
        """None stands for the namespace of kubectl's context."""
        if self.namespace:
            return self.namespace
        return f"runai-{self.project}" if self.scheduler == "runai" else None

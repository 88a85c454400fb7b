"""A Kubernetes cluster, with or without Run:ai's scheduler."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from pixkiln.tasks._config.targets.base import Line, RemoteTarget, SettingsTable, Variable

Name = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$")]
Quantity = Annotated[str, Field(pattern=r"^\d+(\.\d+)?(m|k|[KMGT]i|[MGT])?$")]
PodPath = Annotated[str, Field(pattern=r"^/[^\n\r\x00]*$")]


class Volume(SettingsTable):
    claim: Name
    path: PodPath
    read_only: bool = False


class SecretKey(SettingsTable):
    name: Name
    key: Line


class KubernetesTarget(RemoteTarget):
    kind: Literal["kubernetes"] = "kubernetes"
    image: Line
    """An image with bash, Python, torch and torchvision."""
    folder: Line
    """How files travel: an `s3://` prefix, or the path at which the worker has `claim` mounted."""
    claim: Name | None = None
    """The volume claim that the worker and the pods share, if `folder` is a path."""
    s3_endpoint: Line | None = None
    """The store's address as the pods see it, if it is not the worker's."""
    context: Line | None = None
    """kubectl's context; by default its current one."""
    namespace: Name | None = None
    """By default the context's, or with Run:ai `runai-PROJECT`."""
    nodes: int = Field(default=1, ge=1)
    """Pods, unless the run says."""
    gpus: int = Field(default=1, ge=0)
    """GPUs for each pod."""
    cpu: Quantity | None = None
    """Cores to request for each pod."""
    memory: Quantity | None = None
    """Each pod's request and limit, such as `32Gi`."""
    shared_memory: Quantity = "2Gi"
    """The size of `/dev/shm`, which counts toward `memory`."""
    volumes: list[Volume] = []
    """More claims to mount: `{claim = "...", path = "...", read_only = false}`."""
    secrets: dict[Variable, SecretKey] = {}
    """Variables that Kubernetes fills from its Secrets: `NAME = {name = "...", key = "..."}`."""
    working_dir: PodPath | None = None
    """Where the container starts, and `setup` runs."""
    node_selector: dict[str, str] = {}
    """Labels that a node must have."""
    tolerations: list[dict[str, str | int]] = []
    """As in a pod's manifest."""
    pod: dict[str, Any] = {}
    """More keys for the pod's `spec`, such as `imagePullSecrets` or `securityContext`."""
    max_hours: float = Field(default=72, gt=0, le=168)
    """The Job's deadline, which includes its time in the queue."""
    start_seconds: float = Field(default=900, gt=0)
    """How long to wait for a pod that cannot start, or for the others once one has."""
    scheduler: Literal["runai", "kai"] | None = None
    """Run:ai's scheduler, or its open-source form."""
    project: Name | None = None
    """Run:ai's project, or KAI's queue."""
    gpu_fraction: float | None = Field(default=None, gt=0, lt=1)
    """The share to take of each GPU."""
    gang: bool = True
    """Ask that scheduler to start all of the pods together."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        in_bucket = self.folder.startswith("s3://")
        if in_bucket == bool(self.claim) or not (in_bucket or self.folder.startswith("/")):
            raise ValueError("give folder as an s3:// prefix, or as an absolute path with claim.")
        if bool(self.scheduler) != bool(self.project):
            raise ValueError("scheduler and project go together.")
        if self.gpu_fraction and not (self.scheduler and self.gpus):
            raise ValueError("gpu_fraction needs a scheduler, and gpus of 1 or more.")
        return self

    @property
    def chosen_namespace(self) -> str | None:
        return self.namespace or (f"runai-{self.project}" if self.scheduler == "runai" else None)

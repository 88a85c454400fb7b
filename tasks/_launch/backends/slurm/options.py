"""Reading the user's own sbatch options, some of which change what pixkiln must ask for."""

import re

from pixkiln.tasks._config.targets.hosts import SlurmTarget

_GPU_OPTIONS = ("--gpus", "-G", "--gpus-per-node", "--gpus-per-task", "--gpus-per-socket")
_GPU_RESOURCE = re.compile(r"(gres[:/])?gpu(:.*)?")


def option_value(options: list[str], *names: str) -> str | None:
    """The last value of an option, written as `--name=x`, `--name x`, `-Nx` or `-N x`."""
    value = None
    for option, following in zip(options, [*options[1:], None], strict=False):
        for name in names:
            prefix = f"{name}=" if name.startswith("--") else name
            if option == name:
                value = following
            elif option.startswith(prefix):
                value = option.removeprefix(prefix).strip()
    return value


def clusters(target: SlurmTarget) -> str | None:
    return option_value(target.options, "--clusters", "--cluster", "-M")


def gres(target: SlurmTarget) -> str | None:
    """The value of `--gres`: the options' own, with the GPUs unless an option asks for them."""
    resources = _resources_in_options(target)
    has_gpu_resource = any(_GPU_RESOURCE.fullmatch(resource) for resource in resources)
    has_gpu_option = option_value(target.options, *_GPU_OPTIONS) is not None
    if target.gpus and not has_gpu_resource and not has_gpu_option:
        gpu_type = f"{target.gpu_type}:" if target.gpu_type else ""
        resources.append(f"gpu:{gpu_type}{target.gpus}")
    return ",".join(resources) or None


def gpus_per_node(target: SlurmTarget) -> int:
    """What the options ask for on each node, or else the target's `gpus`."""
    # A node has one task, which starts all of its ranks.
    per_node = option_value(target.options, "--gpus-per-node", "--gpus-per-task")
    if per_node:
        requests = per_node.split(",")
    else:
        requests = [item for item in _resources_in_options(target) if _GPU_RESOURCE.fullmatch(item)]
    if not requests:
        return target.gpus
    counts = [request.rpartition(":")[2] for request in requests]
    return sum(int(count) if count.isdecimal() else 1 for count in counts)


def _resources_in_options(target: SlurmTarget) -> list[str]:
    value = option_value(target.options, "--gres") or ""
    return [resource for resource in value.split(",") if resource]

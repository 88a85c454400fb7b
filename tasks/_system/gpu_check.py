"""Asking torch which GPUs this process has, and whether they work.

As a program, it prints a JSON object with each GPU's error, or null, by the GPU's UUID.
"""

import json


def list_uuids() -> list[str]:
    """In the order of the GPUs' indices. Unlike its index, a UUID is the same in every process.

    Raises RuntimeError if CUDA cannot start, as when the driver is too old.
    """
    import torch  # torch is slow to import.

    if not torch.cuda.device_count():
        return []
    uuids = []
    for index in range(torch.cuda.device_count()):
        properties = torch.cuda.get_device_properties(index)
        prefix = "MIG" if "MIG" in properties.name else "GPU"
        uuids.append(f"{prefix}-{properties.uuid}")
    return uuids


def kernel_error(index: int) -> str | None:
    """Why this GPU cannot run a kernel, as when it is older than the build of torch supports."""
    import torch  # torch is slow to import.

    try:
        torch.ones(2, device=f"cuda:{index}").sum().item()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        return f"{torch.cuda.get_device_name(index)}: {cause}"
    return None


if __name__ == "__main__":
    print(json.dumps({uuid: kernel_error(index) for index, uuid in enumerate(list_uuids())}))

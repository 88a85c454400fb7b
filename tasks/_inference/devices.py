"""Choosing the GPUs that score images: those of the local target that no training job holds."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache

from pixkiln.model_zoo._node import gpu_check, gpu_locks
from pixkiln.tasks._config.settings import load_settings
from pixkiln.tasks._config.targets import Target
from pixkiln.tasks._config.targets.base import LocalTarget
from pixkiln.tasks._system import gpus

log = logging.getLogger(__name__)

_VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
_run_target: ContextVar[Target | None] = ContextVar("run_target", default=None)


@contextmanager
def scoring_on(target: Target) -> Iterator[None]:
    """In this block, a local target's GPUs take the place of those of the target `local`."""
    token = _run_target.set(target)
    try:
        yield
    finally:
        _run_target.reset(token)


@contextmanager
def reserved_gpus() -> Iterator[list[str]]:
    """The GPUs' names for torch. Other scorers may share them, but no training job starts there."""
    with ExitStack() as locks:
        devices = []
        for index, uuid in _allowed_gpus().items():
            descriptor = gpu_locks.lock(uuid, shared=True)
            if descriptor is None:
                log.warning(f"A training job holds GPU {index}, so it is not used for scoring.")
                continue
            locks.callback(os.close, descriptor)
            error = gpu_check.kernel_error(index)
            if error:
                gpus.warn_of_unusable_gpu(error)
            else:
                devices.append(f"cuda:{index}")
        yield devices


def _allowed_gpus() -> dict[int, str]:
    """The UUIDs, by their index in this process."""
    if not gpus.has_gpu_driver():
        return {}
    try:
        uuids = dict(enumerate(gpu_check.list_uuids()))
    except RuntimeError as error:
        gpus.warn_of_unusable_gpu(str(error).partition("\n")[0])
        return {}
    visible_devices = _local_target_variables().get(_VISIBLE_DEVICES)
    if visible_devices is None:
        return uuids
    allowed = _uuids_of(visible_devices)
    return {index: uuid for index, uuid in uuids.items() if uuid in allowed}


def _local_target_variables() -> dict[str, str]:
    target = _run_target.get()
    if not isinstance(target, LocalTarget):
        target = load_settings().target("local")
    return target.env if isinstance(target, LocalTarget) else {}


@cache
def _uuids_of(visible_devices: str) -> list[str]:
    return gpus.visible_gpus({_VISIBLE_DEVICES: visible_devices})

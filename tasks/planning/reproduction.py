"""The request, the data and the plan that train a registered version again, from its own record."""

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from pixkiln.model_zoo.atomic import write_json
from pixkiln.model_zoo.card import BUILT_IN_NETWORKS, ModelCard, read_card
from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.model_zoo.job import START_FOLDER, TrainingPlan
from pixkiln.model_zoo.recipes import Recipe
from pixkiln.tasks.config.analysis_parameters import ReproduceParameters
from pixkiln.tasks.config.parameters import TrainParameters
from pixkiln.tasks.config.settings import load_settings
from pixkiln.tasks.data.formats.fetch import check_dataset
from pixkiln.tasks.data.manifest import Entry, used
from pixkiln.tasks.data.prepared import Dataset
from pixkiln.tasks.data.restoring import find_images, restored_dataset
from pixkiln.tasks.evaluation.network_check import checked_network, digest_without_head
from pixkiln.tasks.jobs.backends.launchers import LAUNCHERS, launcher_for
from pixkiln.tasks.jobs.jobs import read_job
from pixkiln.tasks.jobs.lineage import has_trained_backbone, with_spared_images
from pixkiln.tasks.labels.store import LabelStore
from pixkiln.tasks.planning import pretrained
from pixkiln.tasks.planning.request import Request, check_request
from pixkiln.tasks.registry import state_dicts
from pixkiln.tasks.registry.registry import Registry, parse_reference
from pixkiln.tasks.registry.training_record import JobFacts, TrainingRecord, read_training_record
from pixkiln.tasks.registry.version import ModelVersion
from pixkiln.tasks.runtime.code import code_version
from pixkiln.tasks.runtime.home import cached_folder, fingerprint

log = logging.getLogger(__name__)

_CONFIG_FILE = "deepspeed.json"


class Original:
    """A version with its record. No dataclass, because Prefect would walk through the record."""

    def __init__(self, params: ReproduceParameters) -> None:
        reference = parse_reference(params.model)
        if reference is None:
            raise InputError(f'"{params.model}" is no registered version. Give one as NAME/3.')
        self.params = params
        self.registry = Registry()
        self.version: ModelVersion = self.registry.require(*reference)
        self.card: ModelCard = self.registry.card(self.version)
        self.record: TrainingRecord = read_training_record(self.registry, self.version)
        self.job: JobFacts = self.record.job
        if params.dataset:
            check_dataset(params.dataset)


@dataclass(frozen=True, kw_only=True)
class Restored:
    data: Dataset | None
    """None if an image that the version learned from is lost."""
    gone: list[str]
    """The images that no file holds any more, by their names at the time."""
    lost: list[str]
    """Those of them that training needs, and that the cache does not have either."""


def reproduction_request(original: Original) -> Request:
    """An interrupted reproduction is resumed. A finished one is never reused."""
    version, job = original.version, original.job
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", version.name)[:40]
    job_id = f"reproduce-{name}-{version.number}-{version.cache_key[:6]}"
    earlier = read_job(job_id)
    target = original.params.target or _own_target(original)
    is_own_target = target == job.target
    params = TrainParameters(
        name=version.name,
        target=target,
        budget=original.params.budget,
        nodes=job.nodes if is_own_target else None,
        strategy=job.strategy,
        zero_stage=job.zero_stage,
        deepspeed_config=_as_file(job.deepspeed_options),
        job_id=job_id,
        fresh=earlier is not None and earlier.record.state in ("done", "failed"),
    )
    request = check_request(params)
    gpus = request.launcher.gpus
    processes = job.processes
    if job.use_gpu and processes:
        processes = min(processes, gpus or 1)
    request = replace(request, params=params.model_copy(update={"processes": processes}))

    threads = job.machines[-1].get("threads", "") if job.machines else ""
    if (
        not request.launcher.is_remote
        and threads.isdecimal()
        and int(threads) <= (os.cpu_count() or 1)
    ):
        local = request.target.model_copy(
            update={"env": {**request.target.env, "OMP_NUM_THREADS": threads}}
        )
        request = replace(request, target=local, launcher=launcher_for(local))
    return request


def _own_target(original: Original) -> str:
    name = original.job.target
    try:
        is_rented = LAUNCHERS[load_settings().target(name).kind].is_rented
    except InputError:
        log.warning(f"There is no target {name} here, so this trains on the worker itself.")
        return "local"
    if is_rented:
        raise InputError(
            f"{original.version.uri} was trained on {name}, which costs money. Set target to "
            f"{name} with a budget, or to another target."
        )
    return name


def _as_file(deepspeed_options: dict[str, Any]) -> str | None:
    if not deepspeed_options:
        return None
    key = fingerprint(_CONFIG_FILE, deepspeed_options)
    folder = cached_folder(
        "models", key, lambda draft: write_json(draft / _CONFIG_FILE, deepspeed_options)
    )
    return str(folder / _CONFIG_FILE)


def restore_data(original: Original) -> Restored:
    """Test images decide no weight, so training does without those that are lost."""
    origin = original.record.origin
    if original.params.dataset:
        origin = replace(origin, sources=[original.params.dataset, *origin.sources])
    entries = used(original.registry.manifest(original.version))
    copies = LabelStore(original.version.name).files
    found = find_images(entries, origin, original.card, load_settings(), copies)
    lost = [entry for entry in found.lost if entry.split != "test"]
    data = None if lost else restored_dataset(entries, origin, original.card, found.pixels)
    return Restored(data=data, gone=_names(found.gone), lost=_names(lost))


def _names(entries: list[Entry]) -> list[str]:
    return sorted(entry.file.name for entry in entries)


def reproduction_plan(original: Original, request: Request, data: Dataset) -> TrainingPlan:
    """Nothing is chosen again: the recipe is the one that the version's card has."""
    card = replace(original.card, calibration=None, weights_sha256="", provenance={})
    recipe = Recipe(**original.card.provenance["recipe"])
    start = _start(original)
    if start:
        start = with_spared_images(start, data)
    backbone_digest = ""
    if start or card.network not in BUILT_IN_NETWORKS:
        network = checked_network(card, start)
        backbone_digest = digest_without_head(network, card) if recipe.probe else ""
    is_remote = request.launcher.is_remote
    return TrainingPlan(
        recipe=recipe,
        card=card,
        start=start,
        gpu=original.job.use_gpu is not False and request.launcher.gpus > 0,
        backbone_digest=backbone_digest,
        backbone_was_trained=start is not None and has_trained_backbone(read_card(start)),
        remote_target=fingerprint(request.target.model_dump(mode="json")) if is_remote else "",
        replayed_steps=original.job.planned_steps,
        is_out_of_time=original.job.ran_out_of_time,
    )


def _start(original: Original) -> Path | None:
    """The starting weights: the version's own copy, another version's, or pretrained ones."""
    registry, version, card = original.registry, original.version, original.card
    sha256 = card.provenance["start_weights_sha256"]
    if not sha256:
        return None
    if original.record.has_start:
        key = fingerprint(version.cache_key, START_FOLDER)
        fetch = partial(registry.fetch_artifact, version, START_FOLDER)
        return cached_folder("models", key, fetch) / START_FOLDER
    if earlier := registry.find_by_weights(sha256):
        return registry.model_folder(earlier)

    reason = "no registered version has them"
    if card.network not in BUILT_IN_NETWORKS and not card.code:
        preprocessing = replace(card.preprocessing, views="plain")
        bare = ModelCard(network=card.network, classes=(), preprocessing=preprocessing)
        folder = state_dicts.as_model_folder(pretrained.fetch_pretrained(card.network), bare)
        if read_card(folder).weights_sha256 == sha256:
            return folder
        reason += f", and they are not today's pretrained weights of {card.network}"
    raise PixkilnError(
        f"{version.uri} cannot be trained again, because the weights that it started from "
        f"(sha256 {sha256[:12]}) are gone: {reason}."
    )


def differences(original: Original, machines: list[dict[str, str]]) -> Iterator[str]:
    """What is not as it was then. `machines` are those of the new job."""
    code_then = original.card.provenance["code_version"]
    if code_then != code_version():
        yield f"pixkiln's training code was {code_then}, and is {code_version()}."
    if not original.job.machines:
        yield "The release that trained it recorded no machine, libraries, ranks or time limit."
    for key in dict.fromkeys(key for machine in original.job.machines for key in machine):
        then, now = (
            " and then ".join(dict.fromkeys(machine.get(key, "none") for machine in each))
            for each in (original.job.machines, machines)
        )
        if now and then != now:
            yield f"{key}: it was {then}, and is {now}."

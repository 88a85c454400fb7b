"""Filling a job's folder with all that its ranks need."""

import json
import logging
import shutil
import zipfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo.atomic import atomic_file, atomic_folder
from pixkiln.model_zoo.card import SEEN_FILE, pack_seen, read_card, read_seen
from pixkiln.model_zoo.errors import InputError
from pixkiln.model_zoo.job import (
    JOB_FILE,
    LABEL_SETS_FILE,
    START_FOLDER,
    TRAIN_ROWS,
    VAL_ROWS,
    JobSpec,
    TrainingPlan,
)
from pixkiln.model_zoo.networks.custom import code_digest
from pixkiln.tasks import upgrade
from pixkiln.tasks.config.deepspeed import read_deepspeed_config
from pixkiln.tasks.config.parameters import TrainParameters
from pixkiln.tasks.data import prepared
from pixkiln.tasks.data.prepared import Dataset
from pixkiln.tasks.jobs import lineage
from pixkiln.tasks.jobs.jobs import Job
from pixkiln.tasks.jobs.launcher import CODE_FILE
from pixkiln.tasks.jobs.probe_files import stage_probe
from pixkiln.tasks.jobs.results import newest_checkpoint
from pixkiln.tasks.runtime.code import code_version, model_zoo_files
from pixkiln.tasks.runtime.home import fingerprint

log = logging.getLogger(__name__)


def job_settings(name: str, plan: TrainingPlan, data: Dataset) -> dict[str, Any]:
    """The settings that must be the same when a job is resumed."""
    recipe = asdict(plan.recipe)
    # These change how a batch is computed, and may differ from one attempt to the next.
    for key in ("accumulation", "micro_batch_size", "compile"):
        del recipe[key]
    code = plan.card.code
    value_range = data.preprocessing.value_range
    settings = {
        **recipe,
        "recipe": recipe["name"],
        "name": name,
        "dataset_digest": data.digest,
        "images": sum(data.counts[split] for split in ("train", "val", "test")),
        "image_size": data.preprocessing.size,
        "value_range": list(value_range) if value_range else None,
        "network_code": code_digest(code) if code else code,
        "start_weights": read_card(plan.start).weights_sha256 if plan.start else None,
        "time_limit": plan.time_limit_minutes,
    }
    return upgrade.comparable_job_settings(settings)


def stage(
    job: Job,
    plan: TrainingPlan,
    data: Dataset,
    params: TrainParameters,
    *,
    flow_run_url: str,
) -> JobSpec:
    """Write the job's files, and return its spec. The ranks are not told where test images are."""
    deepspeed = read_deepspeed_config(params)
    if deepspeed.ignored:
        keys = ", ".join(deepspeed.ignored)
        log.warning(f"These keys of {params.deepspeed_config} have no effect in pixkiln: {keys}.")
    _check_same_clipping(job, deepspeed.engine_options)
    packs = _stage_images(job.folder, plan, data)
    if plan.start:
        _copy_start_weights(plan.start, job.folder / START_FOLDER)
    if plan.recipe.probe:
        stage_probe(job.folder, plan, data)
    if data.multi_label:
        _save_array(job.folder / LABEL_SETS_FILE, prepared.label_matrix(data))
    _write_seen_images(job.folder, plan, data)
    write_code(job.folder)
    provenance = {
        "dataset": data.title,
        "dataset_digest": data.digest,
        "recipe": asdict(plan.recipe),
        "start_weights_sha256": job.record.settings["start_weights"],
        "backbone_was_trained": plan.backbone_was_trained or not plan.recipe.head_only,
        "code_version": code_version(),
        "job_id": job.id,
        "flow_run_url": flow_run_url,
    }
    return JobSpec(
        recipe=plan.recipe,
        card=replace(plan.card, provenance=provenance),
        packs=packs,
        identity=fingerprint(job.record.settings),
        has_start=plan.start is not None,
        use_gpu=plan.gpu,
        replayed_steps=plan.replayed_steps,
        log_every=params.log_every,
        checkpoint_seconds=params.checkpoint_seconds,
        checkpoint_epochs=params.checkpoint_epochs or (1 if params.keep_checkpoints else None),
        keep_checkpoints=params.keep_checkpoints,
        strategy=deepspeed.params.strategy,
        zero_stage=deepspeed.params.zero_stage,
        deepspeed_options=deepspeed.engine_options,
    )


def _check_same_clipping(job: Job, deepspeed_options: dict[str, Any]) -> None:
    """Of the options that DeepSpeed gets, only this changes what is learned."""
    if not newest_checkpoint(job.folder):
        return
    try:
        stored = json.loads((job.folder / JOB_FILE).read_bytes())
    except (OSError, ValueError):  # Each attempt writes this file anew.
        return
    before = stored.get("deepspeed_options", {}).get("gradient_clipping", "unset")
    now = deepspeed_options.get("gradient_clipping", "unset")
    if before != now:
        raise InputError(
            f"Job {job.id} has other settings: gradient_clipping was {before}, is {now}. "
            "Change it back to resume the job, or set fresh."
        )


def write_code(folder: Path) -> None:
    """Zip `model_zoo`. The bytes are reproducible, so that a node is sent them only once."""
    with atomic_file(folder / CODE_FILE) as draft, zipfile.ZipFile(draft, "w") as archive:
        # A bare ZipInfo has a fixed date.
        archive.writestr(zipfile.ZipInfo("pixkiln/__init__.py"), b"")
        for name, content in model_zoo_files().items():
            archive.writestr(zipfile.ZipInfo(f"pixkiln/model_zoo/{name}"), content)


def _stage_images(folder: Path, plan: TrainingPlan, data: Dataset) -> list[str]:
    """Write the rows of the training and validation images. Returns the packs that they are in."""
    rows = prepared.split_rows(data, "train", "val")
    chosen = lineage.job_images(plan, data, folder)
    _save_array(folder / TRAIN_ROWS, rows[chosen.train])
    _save_array(folder / VAL_ROWS, rows[chosen.val])
    return prepared.pack_paths(data)


def _save_array(path: Path, array: NDArray[Any]) -> None:
    with atomic_file(path) as draft, draft.open("wb") as file:
        np.save(file, array)


def _copy_start_weights(source: Path, destination: Path) -> None:
    if not destination.exists():
        with atomic_folder(destination) as draft:
            shutil.copytree(source, draft, dirs_exist_ok=True)


def _write_seen_images(folder: Path, plan: TrainingPlan, data: Dataset) -> None:
    """List the digests of the images that this model, or the one that it starts from, has seen."""
    digests = prepared.split_digests(data, "train", "val")
    if plan.start:
        digests += read_seen(plan.start)
    with atomic_file(folder / SEEN_FILE) as draft:
        draft.write_bytes(pack_seen(digests))

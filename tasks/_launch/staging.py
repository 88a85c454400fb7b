"""Filling a job's folder with all that its ranks need."""

import shutil
import zipfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo._atomic import atomic_file, atomic_folder
from pixkiln.model_zoo._card import SEEN_FILE, Preprocessing, pack_seen, read_card, read_seen
from pixkiln.model_zoo._job import START_FOLDER, TRAIN_ROWS, VAL_ROWS, JobSpec, TrainingPlan
from pixkiln.model_zoo._networks.custom import code_digest
from pixkiln.model_zoo._packs import PackedImages
from pixkiln.tasks._config.parameters import TrainParameters
from pixkiln.tasks._datasets import prepared
from pixkiln.tasks._datasets.prepared import Dataset
from pixkiln.tasks._launch.command import CODE_FILE
from pixkiln.tasks._launch.jobs import Job
from pixkiln.tasks._system.code import code_version, model_zoo_files
from pixkiln.tasks._system.home import fingerprint

PIXELS_FILE = "pixels"
Rows = NDArray[np.void]


def job_settings(name: str, plan: TrainingPlan, data: Dataset) -> dict[str, Any]:
    """What may not change on a resume. How a batch is shared out may."""
    recipe = asdict(plan.recipe)
    del recipe["accumulation"], recipe["micro_batch_size"], recipe["compile"]
    return {
        **recipe,
        "recipe": recipe["name"],
        "name": name,
        "dataset_digest": data.digest,
        "images": sum(data.counts[split] for split in ("train", "val", "test")),
        "image_size": data.preprocessing.size,
        "network_code": plan.card.code and code_digest(plan.card.code),
        "start_weights": plan.start and read_card(plan.start).weights_sha256,
    }


def stage(
    job: Job,
    plan: TrainingPlan,
    data: Dataset,
    params: TrainParameters,
    *,
    flow_run_url: str,
    rented: bool,
) -> JobSpec:
    """Test images are no part of it: the ranks never learn where they lie."""
    rows = {
        TRAIN_ROWS: prepared.split_rows(data, "train"),
        VAL_ROWS: prepared.split_rows(data, "val"),
    }
    seen = prepared.split_digests(data, "train", "val")
    if plan.recipe.keep == "last":
        rows = {TRAIN_ROWS: prepared.split_rows(data, "train", "val"), VAL_ROWS: rows[VAL_ROWS][:0]}
    packs = prepared.pack_paths(data)
    if rented:  # The cache's packs also hold other images, which are no stranger's business.
        rows, packs = (
            _repack(job.folder / PIXELS_FILE, packs, rows, data.preprocessing),
            [PIXELS_FILE],
        )
    for name, table in rows.items():
        with atomic_file(job.folder / name) as draft, draft.open("wb") as file:
            np.save(file, table)
    if plan.start:
        seen += read_seen(plan.start)
        if not (job.folder / START_FOLDER).exists():
            with atomic_folder(job.folder / START_FOLDER) as draft:
                shutil.copytree(plan.start, draft, dirs_exist_ok=True)
    with atomic_file(job.folder / SEEN_FILE) as draft:
        draft.write_bytes(pack_seen(seen))
    write_code(job.folder)
    provenance = {
        "dataset": data.title,
        "dataset_digest": data.digest,
        "recipe": asdict(plan.recipe),
        "start_weights_sha256": job.record.settings["start_weights"],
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
        log_every=params.log_every,
        checkpoint_seconds=params.checkpoint_seconds,
        checkpoint_epochs=params.checkpoint_epochs,
        strategy=params.strategy,
        zero_stage=params.zero_stage,
    )


def _repack(
    path: Path, packs: list[str], rows: dict[str, Rows], preprocessing: Preprocessing
) -> dict[str, Rows]:
    moved, written = {}, 0
    with atomic_file(path) as draft, draft.open("wb") as file:
        for name, table in rows.items():
            images, step = (
                PackedImages(packs, table, preprocessing),
                max(1, 2**24 // preprocessing.image_bytes),
            )
            for start in range(0, len(table), step):
                file.write(images.take(np.arange(start, min(start + step, len(table)))).data)
            moved[name] = table.copy()
            moved[name]["pack"], moved[name]["row"] = 0, written + np.arange(len(table))
            written += len(table)
    return moved


def write_code(folder: Path) -> None:
    """The same bytes each time, so that a node that has them is not sent them again."""
    files = {f"pixkiln/model_zoo/{name}": content for name, content in model_zoo_files().items()}
    with atomic_file(folder / CODE_FILE) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, content in {"pixkiln/__init__.py": b"", **files}.items():
            archive.writestr(zipfile.ZipInfo(name), content)

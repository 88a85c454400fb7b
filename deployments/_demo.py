"""`make demo`: a real deployment through a real worker, and then its champion at work."""

import csv
import json
import logging
import shlex
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pixkiln.deployments._cli.app import show_log
from pixkiln.deployments._stack import lifecycle
from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.model_zoo._images import read_image
from pixkiln.tasks._config.settings import load_settings
from pixkiln.tasks._datasets.sources import builtin
from pixkiln.tasks._storage import downloads
from pixkiln.tasks._system.home import home

log = logging.getLogger("pixkiln")
_ANSWER_SECONDS, _SAMPLES = 5, 20


def main() -> None:
    dataset = "cifar10"
    if not _cifar_is_at_hand():
        dataset = "digits"
        log.info(
            f"No source of CIFAR-10 answered within {_ANSWER_SECONDS} s. This demo uses the "
            "bundled digits instead, and registers the model as digits."
        )
    stack = lifecycle.up({"prefect": None, "mlflow": None})
    folder = home() / "demo" / dataset
    _run("train/cifar", {"dataset": dataset, "name": dataset, "output": str(folder)})
    result = json.loads((folder / "result.json").read_bytes())

    images, rows_file = _write_test_images(dataset, folder), folder / "predictions.csv"
    _run("predict/folder", {"images": [str(images)], "model": dataset, "output": str(rows_file)})
    with rows_file.open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    right = sum(Path(row["path"]).parent.name == row["label"] for row in rows)

    prefect, mlflow = stack.addresses.values()
    scripts = shlex.quote(str(Path(sys.executable).parent))
    print(
        f"""
{result["model_uri"]}: {result["accuracy"]:.2%} test accuracy. {result["reason"]}
The champion labelled {right} of {len(rows)} test images right: {rows_file}

Prefect: {prefect.removesuffix("/api")}
MLflow:  {mlflow}

Try next:
  {lifecycle.export_line(stack)} PATH={scripts}:"$PATH"
  pixkiln predict {shlex.quote(rows[0]["path"])} --model {dataset}
  prefect deployment run train/cifar -p dataset={dataset} -p name={dataset} -p seed=1 --watch
  pixkiln train --dataset ./folder-of-class-folders

To stop: {scripts}/pixkiln down"""
    )


def _cifar_is_at_hand() -> bool:
    (places,) = builtin.remotes("cifar10", load_settings())
    with ThreadPoolExecutor(len(places)) as pool:
        return bool(downloads.already_fetched(places)) or any(
            pool.map(lambda place: downloads.answers(place, _ANSWER_SECONDS), places)
        )


def _run(deployment: str, parameters: dict[str, Any]) -> None:
    """Start a run, and show pixkiln's part of its log until it ends."""
    from prefect import get_client
    from prefect.client.schemas.filters import LogFilter, LogFilterFlowRunId

    log.info(f"\nRunning {deployment}")
    with get_client(sync_client=True) as client:
        found = client.read_deployment_by_name(deployment)
        run = client.create_flow_run_from_deployment(found.id, parameters=parameters)
        own_lines, shown = LogFilter(flow_run_id=LogFilterFlowRunId(any_=[run.id])), 0
        while not (run.state and run.state.is_final()):
            time.sleep(1)
            run = client.read_flow_run(run.id)
            for line in client.read_logs(own_lines, offset=shown):
                shown += 1
                if line.task_run_id and not line.message.startswith("Finished in state"):
                    log.info(f"  {line.message}")
    if not run.state.is_completed():
        raise PixkilnError(f"{deployment} ended as {run.state.name}: {run.state.message}")


def _write_test_images(dataset: str, folder: Path) -> Path:
    from pixkiln.tasks._datasets.sources.fetch import fetch_source
    from pixkiln.tasks._storage.archives import list_unpacked
    from pixkiln.tasks._storage.store import read_file

    with (folder / "manifest.csv").open(encoding="utf-8") as manifest:
        tests = [row for row in csv.DictReader(manifest) if row["split"] == "test"]
    labels = {row["path"]: row["label"] for row in tests[:: max(1, len(tests) // _SAMPLES)]}
    for file in list_unpacked(Path(fetch_source(dataset, load_settings()).location)):
        if file.name in labels:
            path = folder / "images" / labels[file.name] / f"{Path(file.name).stem}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            read_image(read_file(file)).save(path)
    return folder / "images"


if __name__ == "__main__":
    show_log()
    try:
        main()
    except PixkilnError as error:
        sys.exit(f"Error: {error}")

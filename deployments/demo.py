"""`make demo`: start the stack, train through a deployment, and label images with the champion."""

import csv
import json
import logging
import shlex
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pixkiln.deployments.cli.app import show_log
from pixkiln.deployments.stack import lifecycle
from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.model_zoo.images.decoder import read_image
from pixkiln.tasks.config.settings import load_settings
from pixkiln.tasks.data.formats import builtin
from pixkiln.tasks.data.formats.fetch import fetch_source
from pixkiln.tasks.orchestration.name_prefix import prefixed
from pixkiln.tasks.orchestration.servers.state import Stack
from pixkiln.tasks.runtime.failures import expected_failures
from pixkiln.tasks.runtime.home import home
from pixkiln.tasks.storage import downloads
from pixkiln.tasks.storage.archives import list_unpacked
from pixkiln.tasks.storage.store import read_file

log = logging.getLogger("pixkiln")

_MIRROR_TIMEOUT_SECONDS = 5
_SAMPLE_IMAGES = 20


def main() -> None:
    dataset = _choose_dataset()
    stack = lifecycle.up()
    folder = home() / "demo" / dataset

    training = f"train/{prefixed('cifar')}"
    quickest = {"model": "sprint_net"} if dataset == "digits" else {}  # Or auto might try others.
    _run_deployment(training, dataset=dataset, name=dataset, output=str(folder), **quickest)
    result = json.loads((folder / "result.json").read_bytes())

    images = _write_test_images(dataset, folder)
    output = folder / "predictions.csv"
    prediction = f"predict/{prefixed('folder')}"
    _run_deployment(prediction, images=[str(images)], model=dataset, output=str(output))
    _print_summary(stack, dataset, result, output)


def _choose_dataset() -> str:
    if _cifar_is_available():
        return "cifar10"
    log.info(
        f"No source of CIFAR-10 answered within {_MIRROR_TIMEOUT_SECONDS} s. This demo uses the "
        "bundled digits instead, and registers the model as digits."
    )
    return "digits"


def _cifar_is_available() -> bool:
    """Whether CIFAR-10 is in the cache, or one of its mirrors responds."""
    (mirrors,) = builtin.remotes("cifar10", load_settings())  # The dataset is one archive.
    if downloads.already_fetched(mirrors):
        return True
    with ThreadPoolExecutor(len(mirrors)) as pool:
        responses = pool.map(
            lambda mirror: downloads.is_reachable(mirror, _MIRROR_TIMEOUT_SECONDS), mirrors
        )
        return any(responses)


def _run_deployment(deployment_name: str, **parameters: Any) -> None:
    """Start a run, and print what its tasks log until it ends."""
    # Prefect may only be imported once `lifecycle.up` has set the server's address.
    from prefect import get_client
    from prefect.client.schemas.filters import LogFilter, LogFilterFlowRunId

    log.info(f"\nRunning {deployment_name}")
    with get_client(sync_client=True) as client:
        deployment = client.read_deployment_by_name(deployment_name)
        run = client.create_flow_run_from_deployment(deployment.id, parameters=parameters)
        log_filter = LogFilter(flow_run_id=LogFilterFlowRunId(any_=[run.id]))
        lines_read = 0
        while not (run.state and run.state.is_final()):
            time.sleep(1)
            run = client.read_flow_run(run.id)
            for line in client.read_logs(log_filter, offset=lines_read):
                lines_read += 1
                if line.task_run_id and not line.message.startswith("Finished in state"):
                    log.info(f"  {line.message}")
    if not run.state.is_completed():
        raise PixkilnError(f"{deployment_name} ended as {run.state.name}: {run.state.message}")


def _write_test_images(dataset: str, folder: Path) -> Path:
    """Save a sample of the test split as PNG files, with a subfolder for each class."""
    test_rows = [row for row in _read_csv(folder / "manifest.csv") if row["split"] == "test"]
    stride = max(1, len(test_rows) // _SAMPLE_IMAGES)
    labels = {row["path"]: row["label"] for row in test_rows[::stride]}

    images = folder / "images"
    source = fetch_source(dataset, load_settings())
    for file in list_unpacked(Path(source.location)):
        if file.name in labels:
            path = images / labels[file.name] / f"{Path(file.name).stem}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            read_image(read_file(file)).save(path)
    return images


def _read_csv(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _print_summary(stack: Stack, dataset: str, result: dict[str, Any], output: Path) -> None:
    rows = _read_csv(output)
    correct = sum(Path(row["path"]).parent.name == row["label"] for row in rows)
    scripts = shlex.quote(str(Path(sys.executable).parent))
    print(
        f"""
{result["model_uri"]}: {result["accuracy"]:.2%} test accuracy. {result["reason"]}
The champion labelled {correct} of {len(rows)} test images right: {output}

Prefect: {stack.prefect_ui_url}
MLflow:  {stack.mlflow_url}

Try next:
  {stack.export_line()} PATH={scripts}:"$PATH"
  pixkiln predict {shlex.quote(rows[0]["path"])} --model {dataset}
  prefect deployment run train/cifar -p dataset={dataset} -p name={dataset} -p seed=1 --watch
  pixkiln train --dataset ./folder-of-class-folders

To stop: {scripts}/pixkiln down"""
    )


if __name__ == "__main__":
    show_log()
    try:
        with expected_failures():
            main()
    except PixkilnError as error:
        sys.exit(f"Error: {error}")

"""`pixkiln serve` against `mlflow models serve`, and its memory over many requests and switches.

python -m benchmarks.serving [tiny] [compact] [photo] [memory]

Both servers get the same version and the same requests to /invocations, with one image each, from
eight clients on this machine. The weights are random, which costs the same time.
"""

import base64
import http.client
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count, islice

import httpx
import numpy as np
import psutil

from benchmarks.rig import ANTS_BEES, check_targets, read_archive_files, scratch_site
from pixkiln.model_zoo.recipes import RECIPES
from pixkiln.tasks.orchestration.servers.temporary import is_healthy
from pixkiln.tasks.registry import DEFAULT_ENVIRONMENT
from pixkiln.tasks.registry.address import local_uri
from pixkiln.tasks.registry.registry import Registry
from pixkiln.tasks.registry.runs import Runs
from tests.support.images import picture
from tests.support.models import make_model
from tests.support.serving import serving
from tests.support.site import free_port, wait_for
from tests.support.team import command

CLIENTS = 8
SECONDS = 6
MODELS = {
    "tiny": ("simple_cnn", 32),
    "compact": (RECIPES["compact"].network, RECIPES["compact"].image_size),
    "photo": (RECIPES["probe"].network, 224),
}


def register(site, name, network, size):
    folder = make_model(site.folder / name, network=network, size=size)
    key = f"{name}-{time.time()}"
    run = Runs().open(
        model=name, job_key=key, title=key, parameters={}, tags={}, artifact_root=None
    )
    return Registry().register(name, run, model=folder, files=[], tags={})


def make_champion(version):
    assert Registry().promote(version, Registry().find(version.name, "champion"))


def request_bodies(size):
    if size <= 32:
        files = [picture(seed, side=size) for seed in range(32)]
    else:
        photos = read_archive_files(ANTS_BEES).items()
        files = islice((content for name, content in photos if name.endswith(".jpg")), 32)
    records = ([{"image": base64.b64encode(file).decode()}] for file in files)
    return [json.dumps({"dataframe_records": each}).encode() for each in records]


def send(url, bodies, goes_on):
    """Each request's seconds. http.client takes far less of the shared cores than httpx."""
    numbers = count()

    def client(_):
        connection = http.client.HTTPConnection("127.0.0.1", httpx.URL(url).port, timeout=120)
        times = []
        while goes_on(number := next(numbers)):
            start = time.perf_counter()
            body = bodies[number % len(bodies)]
            connection.request("POST", "/invocations", body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            answer = response.read()
            times.append(time.perf_counter() - start)
            assert response.status == 200 and b'"label"' in answer, answer
        return times

    with ThreadPoolExecutor(CLIENTS) as pool:
        return np.concatenate(list(pool.map(client, range(CLIENTS))))


def family(process):
    parent = psutil.Process(process.pid)
    return [parent, *parent.children(recursive=True)]


def cpu_seconds(process):
    return sum(sum(member.cpu_times()[:2]) for member in family(process))


def measure(title, process, url, bodies):
    """Returns the requests a second."""
    send(url, bodies, lambda number: number < 2 * CLIENTS)
    cpu_before, start = cpu_seconds(process), time.perf_counter()
    times = send(url, bodies, lambda _: time.perf_counter() < start + SECONDS)
    rate = len(times) / (time.perf_counter() - start)
    cpu = 1000 * (cpu_seconds(process) - cpu_before) / len(times)
    p50, p99 = 1000 * np.percentile(times, [50, 99])
    figures = f"p50 {p50:.1f} ms, p99 {p99:.1f} ms, {cpu:.2f} CPU ms a request"
    print(f"{title}: {rate:.1f} requests/s, {figures}", flush=True)
    return rate


@contextmanager
def mlflow_serving(site, name):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    arguments = ("-m", f"models:/{name}@champion", "--port", port, "--env-manager", "local")
    with command(
        site, "mlflow", "models", "serve", *arguments, MLFLOW_TRACKING_URI=local_uri()
    ) as process:
        wait_for(lambda: is_healthy(f"{url}/ping"), what="MLflow's server")
        yield process, url


def speed(site, name):
    network, size = MODELS[name]
    make_champion(register(site, name, network, size))
    bodies = request_bodies(size)
    with mlflow_serving(site, name) as server:
        theirs = measure(f"{name}, MLflow", *server, bodies)
    with serving(site, name) as server:
        ours = measure(f"{name}, pixkiln", *server, bodies)
    return [(f"{name}: {ours / theirs:.2f} times MLflow's requests a second", ours >= 2 * theirs)]


def memory(site):
    """The weights are ResNet-18's 45 MB, so that a version that stays in memory shows."""
    versions = [register(site, "switched", "resnet18", 16) for _ in range(3)]
    make_champion(versions[0])
    bodies = request_bodies(16)
    megabytes, delays = [], []
    with serving(site, "switched") as (process, url), httpx.Client(trust_env=False) as client:

        def has_switched_to(version):
            return client.get(f"{url}/health").json()["models"]["switched"]["version"] == version

        for switch in range(1, 11):
            version = versions[switch % len(versions)]
            make_champion(version)
            start = time.perf_counter()
            wait_for(lambda: has_switched_to(str(version.number)))  # noqa: B023
            delays.append(time.perf_counter() - start)
            send(url, bodies, lambda number: number < 1000)
            time.sleep(1)  # The old version is freed at the next poll.
            megabytes.append(sum(member.memory_info().rss for member in family(process)) / 1e6)
    print("MB after each switch and 1,000 requests:", *(f"{each:.0f}" for each in megabytes))
    growth = megabytes[-1] / megabytes[0]
    return [
        (f"memory: {growth:.2f} times as much at the end", growth < 1.05),
        (f"the slowest switch: {max(delays):.1f} s", max(delays) <= 15),
    ]


def main(names):
    checks = []
    with scratch_site() as site:
        os.environ.clear()
        os.environ.update(site.env | DEFAULT_ENVIRONMENT)
        for name in names or ("tiny", "photo", "memory"):
            checks += memory(site) if name == "memory" else speed(site, name)
    check_targets(*checks)


if __name__ == "__main__":
    main(sys.argv[1:])

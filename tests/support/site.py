"""A pixkiln home of its own, driven from outside as a user would. Benchmarks use it too."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import httpx
import psutil

from pixkiln.tasks.orchestration.servers.state import NO_TELEMETRY

SCRIPTS = Path(sys.executable).parent
FINAL = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")
TRAIN_STEPS = {
    "check-parameters",
    "fetch-dataset",
    "prepare-dataset",
    "check-history",
    "start-selection",
    "plan-training",
    "train-model",
    "calibrate-model",
    "score-model",
    "register-model",
    "promote-model",
    "report-training",
}
_UNSAFE_PREFIXES = (
    "PREFECT_",
    "MLFLOW_",
    "AWS_",
    "CLORE_",
    "WANDB_",
    "LABEL_STUDIO_",
    "KUBE",
    "PIXKILN_HOME",
    "PIXKILN_CONFIG",
    "PIXKILN_NAME_PREFIX",
)

# This socket never listens, and while it is bound no other program can take its port.
_reserved = socket.socket()
_reserved.bind(("127.0.0.1", 0))
DEAD_ADDRESS = f"http://127.0.0.1:{_reserved.getsockname()[1]}"

# Making a client loads the system's certificates, which takes far longer than a request.
_client = httpx.Client(timeout=60, trust_env=False, headers={"Connection": "close"})


def isolated(environment):
    """The environment without anything that could point at a real server or account."""
    return {
        **{k: v for k, v in environment.items() if not k.startswith(_UNSAFE_PREFIXES)},
        **NO_TELEMETRY,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": DEAD_ADDRESS,
        "KUBECONFIG": os.devnull,
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "NO_PROXY": "127.0.0.1,127.0.0.2,localhost",
    }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(look, seconds=420, what=None):
    """Call `look` until its result is true, and return that.

    A costly look is taken less often, because it takes a core from what it waits for.
    """
    deadline = time.monotonic() + seconds
    while True:
        began = time.monotonic()
        if found := look():
            return found
        now = time.monotonic()
        if now > deadline:
            raise TimeoutError(f"after {seconds} s, still no {what or look}")
        time.sleep(min(max(0.1, 20 * (now - began)), 0.7))


@contextmanager
def suspended(processes):
    """Hold the processes still, so that they neither finish too soon nor take up a core."""
    assert processes
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()


def _of_job(processes, job):
    """A job's processes work in its folder. The command of a single rank may not name that."""
    found = []
    for process in processes:
        with suppress(psutil.Error):
            if job in Path(process.cwd()).name:
                found.append(process)
    return found


class Site:
    def __init__(self, folder, settings="", scripts=SCRIPTS, poll_seconds=4, **environment):
        """Its workers poll less often than a user's, to leave their core to the other tests."""
        self.folder = Path(folder)
        self.home = self.folder / "home"
        self.scripts = scripts
        self.home.mkdir(parents=True, exist_ok=True)
        self.configure(settings)
        self.env = isolated(os.environ) | environment
        self.env |= {"PIXKILN_HOME": str(self.home), "PREFECT_HOME": str(self.folder / "profiles")}
        self.env["PREFECT_WORKER_QUERY_SECONDS"] = str(poll_seconds)
        self.is_up = False

    @cached_property
    def ports(self):
        """Prefect's and MLflow's. They are chosen late, so that they are still free at `up`."""
        return free_port(), free_port()

    def configure(self, settings):
        (self.home / "pixkiln.toml").write_text(settings)

    def spawn(self, program, *arguments, **environment):
        return subprocess.Popen(
            [str(self.scripts / program), *map(str, arguments)],
            env=self.env | environment,
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def call(self, program, *arguments, status=0, **environment):
        process = self.spawn(program, *arguments, **environment)
        out, err = process.communicate()
        assert process.returncode == status, f"status {process.returncode}\n{out}\n{err}"
        return subprocess.CompletedProcess(arguments, status, out, err)

    def pixkiln(self, *arguments, **options):
        return self.call("pixkiln", *arguments, **options)

    def json(self, *arguments, **options):
        return json.loads(self.pixkiln(*arguments, "--json", **options).stdout)

    def up(self, *flags):
        ports = "--port", self.ports[0], "--mlflow-port", self.ports[1]
        printed = self.json("up", "--detach", *ports, *flags)
        self.addresses = {
            "PREFECT_API_URL": printed["prefect_api_url"],
            "MLFLOW_TRACKING_URI": printed["mlflow_tracking_uri"],
        }
        self.is_up = True
        return self

    def down(self):
        if (self.home / "stack.json").exists():
            self.pixkiln("down")
        self.is_up = False

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.down()

    def prefect(self, *arguments, **options):
        return self.call("prefect", *arguments, **self.addresses, **options)

    def api(self, method, path, body=None):
        url = self.addresses["PREFECT_API_URL"] + path
        login = self.env.get("PREFECT_API_AUTH_STRING")
        auth = tuple(login.split(":", 1)) if login else None
        for _ in range(20):  # SQLite answers 503 while it is busy.
            reply = _client.request(method, url, json=body, auth=auth)
            if reply.status_code != 503:
                break
            time.sleep(0.5)
        return reply.raise_for_status().json() if reply.content else None

    def mlflow(self):
        from mlflow import MlflowClient

        return MlflowClient(*[self.addresses["MLFLOW_TRACKING_URI"]] * 2)

    def deployment(self, name):
        return self.api("GET", f"/deployments/name/{name}")

    def submit(self, deployment, **parameters):
        path = f"/deployments/{self.deployment(deployment)['id']}/create_flow_run"
        return self.api("POST", path, {"parameters": parameters})["id"]

    def run(self, run):
        return self.api("GET", f"/flow_runs/{run}")

    def state(self, run):
        return self.run(run)["state"]

    def finish(self, run, seconds=600):
        """Wait for the run's final state, and return it."""
        wait_for(lambda: self.state(run)["type"] in FINAL, seconds, f"end of run {run}")
        return self.state(run)

    def cancel(self, run):
        self.api("POST", f"/flow_runs/{run}/set_state", {"state": {"type": "CANCELLING"}})

    def retry(self, run):
        """What the UI's Retry button sends."""
        if self.state(run)["type"] == "CRASHED":
            time.sleep(8)  # The worker reports one crash twice, and would crash the retry.
        state = {"type": "SCHEDULED", "name": "AwaitingRetry"}
        self.api("POST", f"/flow_runs/{run}/set_state", {"state": state, "force": True})

    def of_run(self, kind, run):
        """A run's `logs`, `task_runs` or `artifacts`."""
        return self.api("POST", f"/{kind}/filter", {kind: {"flow_run_id": {"any_": [run]}}})

    def completed_steps(self, run):
        """The sorted names of the run's completed tasks."""
        tasks = self.of_run("task_runs", run)
        return sorted(task["name"] for task in tasks if task["state_type"] == "COMPLETED")

    def log(self, run):
        return "\n".join(line["message"] for line in self.of_run("logs", run))

    def log_with(self, run, text):
        """Prefect sends logs in batches, so a run's last lines may come after its final state."""
        wait_for(lambda: text in self.log(run), 60, f"{text!r} in the log")
        return self.log(run)

    def announced(self, model):
        """The kind and the version of each Prefect event about a model, oldest first."""
        about = {"resource": {"id": [f"pixkiln.model.{model}"]}, "order": "ASC"}
        events = self.api("POST", "/events/filter", {"filter": about})["events"]
        return [
            (e["event"].removeprefix("pixkiln.model."), e["payload"]["version"]) for e in events
        ]

    def events(self, job, kind):
        from pixkiln.model_zoo.events import parse

        logs = (self.home / "jobs" / job).glob("attempt-*.log")
        logs = sorted(logs, key=lambda path: int(path.stem.split("-")[1]))
        lines = (line for log in logs for line in log.read_text(errors="replace").splitlines())
        return [event for event in map(parse, lines) if event and event["kind"] == kind]

    def record(self, job):
        return json.loads((self.home / "jobs" / job / "record.json").read_text())

    def processes(self, *words):
        """Live processes of this site, and of no other, whose command has all the words."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                command = " ".join(process.cmdline())
                if process.pid == os.getpid() or not all(word in command for word in words):
                    continue
                if process.environ().get("PIXKILN_HOME") == str(self.home):
                    found.append(process)
        return found

    def ranks(self, job=""):
        return _of_job(self.processes(" -u ", ".trainer"), job)

    def torchruns(self, job=""):
        return self.processes("torch.distributed.run", job)

    def trainers(self, job=""):
        return _of_job(self.processes("model_zoo.trainer"), job)

    def flows(self):
        return self.processes("prefect.engine")

    def flow(self, run):
        """The process of one deployed run."""
        (process,) = (p for p in self.flows() if p.environ().get("PREFECT__FLOW_RUN_ID") == run)
        return process

    def service(self, name):
        """The main process of a server or worker, if it runs."""
        pid, _ = json.loads((self.home / "stack.json").read_text())["processes"][name]
        return next((process for process in self.processes() if process.pid == pid), None)

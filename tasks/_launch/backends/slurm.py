"""torchrun under `sbatch`. An attempt is found by its job's name, so none is submitted twice."""

import logging
import shlex
import time
from contextlib import suppress
from pathlib import Path

from pixkiln.model_zoo._job import CHECKPOINT_FOLDER, RESULT_FILE
from pixkiln.model_zoo._trainer.stopping import GRACE_SECONDS
from pixkiln.tasks._config.targets.hosts import SlurmTarget
from pixkiln.tasks._launch.backends.common import scripts
from pixkiln.tasks._launch.backends.common.remote import RemoteJob, remote_handle, with_retries
from pixkiln.tasks._launch.backends.common.shell import Shell, UnreachableError
from pixkiln.tasks._launch.diagnosis import Failure
from pixkiln.tasks._launch.jobs import Job
from pixkiln.tasks._launch.launcher import Handle, Launcher, ResourceRequest, Status

log = logging.getLogger(__name__)
_LOG_SECONDS = 1.0
_FORGOTTEN = "FORGOTTEN"
# A state that is in neither table, or no answer at all, counts as waiting.
_RUNNING = {"RUNNING", "COMPLETING", "SIGNALING", "STAGE_OUT"}
_ENDED = {
    **dict.fromkeys(("COMPLETED", "FAILED", _FORGOTTEN)),
    "CANCELLED": Failure("error", "Somebody cancelled the job in Slurm."),
    "OUT_OF_MEMORY": Failure(
        "error", "Slurm ended the job for its memory. Raise the target's memory."
    ),
    "DEADLINE": Failure("error", "The job missed its deadline in Slurm."),
    "TIMEOUT": Failure("preempted", "The job reached Slurm's time limit."),
    "PREEMPTED": Failure("preempted", "Slurm preempted the job."),
    "NODE_FAIL": Failure("preempted", "Slurm lost a node."),
    "BOOT_FAIL": Failure("preempted", "Slurm could not boot a node."),
}


def _cpus(target: SlurmTarget) -> int:
    """Slurm's own default would be one CPU for all the ranks of a node."""
    in_options = any(option.startswith(("--cpus", "-c")) for option in target.options)
    return target.cpus or (0 if in_options else 2 * target.gpus)


def batch_script(target: SlurmTarget, job: Job, nodes: int, processes: int) -> str:
    attempt, more = job.record.attempts, '--names="$names" --first="$first"'
    cpus = f" --cpus-per-task={_cpus(target)}" if _cpus(target) else ""
    lines = [
        *scripts.opening(target, attempt),
        'names=$(scontrol show hostnames "$SLURM_JOB_NODELIST")',
        # A node's name need not be in DNS.
        'first=$(scontrol -o show node "$(echo "$names" | head -n 1)" | grep -o "NodeAddr=[^ ]*")',
        "first=${first#NodeAddr=}",
        "rm -f warned; touch began",
        f"srun --export=ALL --kill-on-bad-exit=0 --wait=30{cpus} \\",
        f"  {scripts.node_command(target, job, nodes, processes, more)} &",
        "step=$!",
        "trap 'kill -USR1 $step' USR1",
        "trap : TERM  # The ranks get it too, and need a moment to checkpoint.",
        "while wait $step; status=$?; kill -0 $step 2>/dev/null; do :; done",
        "# Only after progress, or too short a time limit would requeue it for ever.",
        f"if [ -e warned ] && [ -e wanted-{attempt} ] && [ ! -e {RESULT_FILE} ] &&",
        f"""  [ -n "$(find {CHECKPOINT_FOLDER} -name 'step-*' -newer began)" ]; then""",
        '  scontrol requeue "$SLURM_JOB_ID"',
        "fi",
        "exit $status",
    ]
    return "\n".join(lines) + "\n"


def sbatch_options(target: SlurmTarget, name: str, attempt: int, nodes: int) -> list[str]:
    gres = ":".join(filter(None, ("gpu", target.gpu_type, str(target.gpus))))
    chosen = {
        **{
            key: getattr(target, key)
            for key in ("partition", "account", "qos", "constraint", "time")
        },
        "gres": target.gpus and gres,
        "cpus-per-task": _cpus(target),
        "mem": target.memory,
    }
    return [
        "--requeue",
        *(f"--{key}={value}" for key, value in chosen.items() if value),
        *target.options,
        # Last, so that they win: pixkiln relies on them.
        *(f"--job-name={name}", f"--nodes={nodes}", "--ntasks-per-node=1", "--parsable"),
        *(f"--output=attempt-{attempt}.log", f"--error=attempt-{attempt}.log"),
        *("--open-mode=append", f"--signal=B:USR1@{target.warning_seconds}"),
    ]


class SlurmLauncher(Launcher):
    has_queue = True

    def __init__(self, target: SlurmTarget) -> None:
        self._target = target
        self._shell = Shell(target.login, target.ssh_options)
        self._attempts: dict[str, RemoteJob] = {}
        self._status, self._polled, self._asked = Status("running"), 0.0, 0.0

    @property
    def gpus(self) -> int:
        return self._target.gpus

    def count_nodes(self, asked: int | None) -> int:
        return asked or self._target.nodes

    def plan(self, job: Job, shape: ResourceRequest) -> Handle:
        target, nodes, attempt = self._target, self.count_nodes(shape.nodes), job.record.attempts
        processes = shape.ranks_per_node(target, self.gpus)
        handle = remote_handle(target, job, shape, batch_script(target, job, nodes, processes))
        name = f"pixkiln-{handle['name']}-{attempt}"
        command = shlex.join(["sbatch", *sbatch_options(target, name, attempt, nodes)])
        command += f' run-{attempt}.sh "$PWD"'
        where = f"On {self._shell.name}, in {target.folder}/jobs/{handle['name']}"
        shown = f"{where}:\n{command}\n\nrun-{attempt}.sh:\n{handle['script']}"
        held = {"nodes": nodes, "gpus": self.gpus}
        return handle | held | {"job_name": name, "command": command, "shown": shown}

    def _job(self, handle: Handle) -> RemoteJob:
        return self._attempts.setdefault(handle["log"], RemoteJob(self._shell, handle))

    def _slurm(self, script: str) -> str:
        """Over SSH, Slurm's commands may be on the PATH of a login shell only."""
        if not self._target.login:
            return script
        inner = shlex.quote(f'exec >&3; cd "$0" || exit; {script}')
        return f'bash -lc {inner} "$PWD" 3>&1 >/dev/null'

    def start(self, handle: Handle) -> None:
        job, seconds = self._job(handle), self._target.start_seconds
        check = scripts.python_check(self._target, handle["packages"])
        with_retries(lambda: self._shell.run(check), seconds)
        with_retries(job.send, seconds)
        known = f"squeue -h -t all --name={handle['job_name']} -o %i"
        submit = self._slurm(
            f'id=$({known}) && if [ -n "$id" ]; then echo "$id"; else {handle["command"]}; fi'
        )
        number = with_retries(lambda: job.run(submit), seconds).decode().strip().partition(";")[0]
        log.info(f"Submitted Slurm job {number}.")
        self._polled = self._asked = 0.0

    def poll(self, handle: Handle) -> Status:
        now = time.monotonic()
        if now - self._polled >= _LOG_SECONDS:
            self._look(handle, ask=now - self._asked >= self._target.poll_seconds)
        return self._status

    def _look(self, handle: Handle, *, ask: bool) -> None:
        """The log is read each time. The controller, which all users share, only if `ask`."""
        name = handle["job_name"]
        question = self._slurm(
            f"found=$(squeue -h -t all --name={name} -o '%T|%r') || found='UNKNOWN|no answer'; "
            '[ -n "$found" ] || '
            f"found=$(sacct -nXP -S now-30days --name={name} -o State 2>/dev/null); "
            f'echo "${{found:-{_FORGOTTEN}}}" | tail -n 1'
        )
        try:
            sight = self._job(handle).look(question if ask else ":")
        except UnreachableError as error:
            self._status, self._asked = Status("waiting", str(error)), 0.0
        else:
            if ask:
                self._status = self._read(sight.answer, sight.exit_code, handle)
                self._asked = time.monotonic()
            elif sight.exit_code is not None and self._status.state == "running":
                self._asked = 0.0  # The script has just ended.
        self._polled = time.monotonic()

    def _read(self, answer: str, exit_code: int | None, handle: Handle) -> Status:
        state, _, reason = answer.partition("|")
        state = state.partition(" ")[0]  # sacct says "CANCELLED by 1000".
        if state in _RUNNING:
            return Status("running")
        if state not in _ENDED:
            why = "" if reason in ("", "None") else f" ({reason})"
            return Status("waiting", f"the Slurm job is {state or 'UNKNOWN'}{why}")
        ending = _ENDED[state]
        if state == "FAILED" and not Path(handle["log"]).exists():
            ending = Failure(
                "error",
                f"The Slurm job failed ({reason}) and wrote no log. Can the compute nodes write to "
                f"the target's folder, {handle['folder']}?",
            )
        return Status("ended", exit_code=exit_code, ending=ending)

    def collect(self, handle: Handle) -> None:
        if with_retries((job := self._job(handle)).collect, self._target.start_seconds):
            job.remove()

    def stop(self, handle: Handle) -> None:
        job, deadline = self._job(handle), time.monotonic() + GRACE_SECONDS + 4
        with suppress(UnreachableError):  # It then stops by itself, after reattach_seconds.
            job.unwant()
            self._look(handle, ask=True)
            # By itself at first: some sites give a cancelled job too little time to checkpoint.
            while self._status.state == "running" and time.monotonic() < deadline:
                time.sleep(1)
                self._look(handle, ask=True)
            if self._status.state != "ended":
                job.run(self._slurm(f"scancel --name={handle['job_name']}"))
        self._polled = self._asked = 0.0

    def release(self, job: Job) -> None:
        """Slurm takes the nodes back when an attempt ends."""

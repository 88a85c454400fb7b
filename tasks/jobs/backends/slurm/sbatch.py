"""An attempt's batch script and options, and the commands that submit, find and cancel it.

`submission-N/` is made just before sbatch runs, and holds its output. So an attempt is submitted
once at most, whatever squeue shows.

The commands run in the job's folder.
"""

import re
import shlex

from pixkiln.model_zoo.job import CHECKPOINT_FOLDER, RESULT_FILE
from pixkiln.tasks.config.targets.hosts import SlurmTarget
from pixkiln.tasks.jobs.backends import scripts
from pixkiln.tasks.jobs.jobs import Job
from pixkiln.tasks.jobs.launcher import Handle

_GPU_OPTIONS = ("--gpus", "-G", "--gpus-per-node", "--gpus-per-task", "--gpus-per-socket")
_GPU_RESOURCE = re.compile(r"(gres[:/])?gpu(:.*)?")

_DEFAULT_CPUS_PER_GPU = 2

NOT_FOUND_STATE = "FORGOTTEN"
"""This stands for the state of a job that neither squeue nor sacct knows."""

_JOB_ID = re.compile(rb"^(\d+)(;\S+)?$", re.MULTILINE)
# A profile can set default filters, such as SQUEUE_PARTITION, which would hide the job.
_UNSET_FILTERS = "unset ${!SQUEUE_@} ${!SACCT_@} ${!SCANCEL_@}"


def option_value(options: list[str], *names: str) -> str | None:
    """The last value of an option, written as `--name=x`, `--name x`, `-Nx` or `-N x`."""
    value = None
    for option, following in zip(options, [*options[1:], None], strict=False):
        for name in names:
            prefix = f"{name}=" if name.startswith("--") else name
            if option == name:
                value = following
            elif option.startswith(prefix):
                value = option.removeprefix(prefix).strip()
    return value


def clusters(target: SlurmTarget) -> str | None:
    return option_value(target.options, "--clusters", "--cluster", "-M")


def gres_option(target: SlurmTarget) -> str | None:
    """The value of `--gres`: the options' own, with the GPUs unless an option asks for them."""
    resources = _resources_in_options(target)
    has_gpu_resource = any(_GPU_RESOURCE.fullmatch(resource) for resource in resources)
    has_gpu_option = option_value(target.options, *_GPU_OPTIONS) is not None
    if target.gpus and not has_gpu_resource and not has_gpu_option:
        gpu_type = f"{target.gpu_type}:" if target.gpu_type else ""
        resources.append(f"gpu:{gpu_type}{target.gpus}")
    return ",".join(resources) or None


def gpus_per_node(target: SlurmTarget) -> int:
    """What the options ask for on each node, or else the target's `gpus`."""
    # A node has one task, which starts all of its ranks.
    per_node = option_value(target.options, "--gpus-per-node", "--gpus-per-task")
    if per_node:
        requests = per_node.split(",")
    else:
        requests = [item for item in _resources_in_options(target) if _GPU_RESOURCE.fullmatch(item)]
    if not requests:
        return target.gpus
    counts = [request.rpartition(":")[2] for request in requests]
    return sum(int(count) if count.isdecimal() else 1 for count in counts)


def _resources_in_options(target: SlurmTarget) -> list[str]:
    value = option_value(target.options, "--gres") or ""
    return [resource for resource in value.split(",") if resource]


def batch_script(
    target: SlurmTarget, job: Job, nodes: int, processes: int, packages: list[str]
) -> str:
    """Slurm sends USR1 before the time limit. The ranks then checkpoint, and the job requeues."""
    attempt = job.record.attempts
    cpus = _cpus_per_node(target)
    cpus_flag = f" --cpus-per-task={cpus}" if cpus else ""
    node_flags = '--names="$names" --first="$first"'
    lines = [
        *scripts.script_header(target, attempt),
        f"srun --export=ALL{cpus_flag} {scripts.inline_python_check(packages)}",
        'names=$(scontrol show hostnames "$SLURM_JOB_NODELIST")',
        # Ask Slurm for the first node's address, because its name may not be in DNS. If the
        # site hides it, each node uses the address from which srun reached it.
        'first=$(scontrol --all -o show node "${names%%[[:space:]]*}" 2>/dev/null)',
        'first=$(echo "$first" | grep -o "NodeAddr=[^ ]*")',
        "first=${first#NodeAddr=}",
        # A node creates `warned` when it gets USR1.
        "rm -f warned; touch began",
        f"srun --export=ALL --kill-on-bad-exit=0 --wait=30{cpus_flag} \\",
        f"  {scripts.node_command(target, job, nodes, processes, node_flags)} &",
        "step=$!",
        "trap 'kill -USR1 $step' USR1",
        "trap : TERM  # The ranks get it too, and need a moment to checkpoint.",
        # A signal interrupts `wait`, so wait again until srun has ended.
        "while wait $step; status=$?; kill -0 $step 2>/dev/null; do :; done",
        "# Only after progress, or too short a time limit would requeue it for ever.",
        f"if [ -e warned ] && [ -e wanted-{attempt} ] && [ ! -e {RESULT_FILE} ] &&",
        f"""  [ -n "$(find {CHECKPOINT_FOLDER} -name 'step-*' -newer began)" ]; then""",
        '  scontrol requeue "$SLURM_JOB_ID"',
        "fi",
        "exit $status",
    ]
    return "\n".join(lines) + "\n"


def sbatch_options(target: SlurmTarget, job_name: str, attempt: int, nodes: int) -> list[str]:
    settings = {
        "partition": target.partition,
        "account": target.account,
        "qos": target.qos,
        "constraint": target.constraint,
        "time": target.time,
        "cpus-per-task": _cpus_per_node(target),
        "mem": target.memory,
    }
    from_settings = [f"--{name}={value}" for name, value in settings.items() if value]
    required = [
        f"--job-name={job_name}",
        f"--nodes={nodes}",
        "--ntasks-per-node=1",
        "--parsable",
        f"--output=attempt-{attempt}.log",
        f"--error=attempt-{attempt}.log",
        "--open-mode=append",
        f"--signal=B:USR1@{target.warning_seconds}",
    ]
    gres = gres_option(target)
    if gres:
        required.append(f"--gres={gres}")
    # A later option overrides an earlier one, so those that pixkiln relies on come last.
    return ["--requeue", *from_settings, *target.options, *required]


def _cpus_per_node(target: SlurmTarget) -> int:
    """The CPUs to ask for, or 0 to ask for none. Slurm's default is one for all ranks of a node."""
    if target.cpus:
        return target.cpus
    if any(option.startswith(("--cpus", "-c")) for option in target.options):
        return 0
    return _DEFAULT_CPUS_PER_GPU * gpus_per_node(target)


def submit_once(handle: Handle) -> str:
    """Prints sbatch's output, which is empty while an earlier call's sbatch is still running."""
    folder = _submission_folder(handle)
    return (
        f"if mkdir {folder} 2>/dev/null; then "
        f"{handle['command']} >{folder}/output 2>{folder}/error || touch {folder}/refused; fi; "
        f"if [ -e {folder}/refused ]; then cat {folder}/error {folder}/output >&2; exit 1; fi; "
        f"cat {folder}/output"
    )


def parse_job_id(output: bytes) -> str | None:
    """sbatch prints "ID" or "ID;CLUSTER". A site's plug-in may print other lines around that."""
    matches = _JOB_ID.findall(output)
    return matches[-1][0].decode() if matches else None


def print_state(handle: Handle, clusters: str | None) -> str:
    """Prints "STATE|REASON", or only the state if the job has left squeue."""
    name = f"--name={handle['job_name']}"
    # --all adds hidden partitions. It also adds a federation's revoked copies of the job.
    squeue = f"squeue --noheader --all --states=all ${{where:---federation}} {name} -o '%T|%r'"
    sacct = f"sacct -nXP -S now-30days $where {name} -o State"
    steps = [
        _prepare(handle, clusters),
        f"listed=$({squeue}) && missing= || missing='UNKNOWN|no answer'",
        """found=$(echo "$listed" | grep '|' | grep -v ^REVOKED)""",
        "found=${found:-$missing}",
        f'[ -n "$found" ] || found=$({sacct} 2>/dev/null | grep -v ^REVOKED)',
        f'echo "${{found:-{NOT_FOUND_STATE}}}" | tail -n 1',
    ]
    return "; ".join(steps)


def cancel(handle: Handle, clusters: str | None) -> str:
    return f"{_prepare(handle, clusters)}; scancel $where --name={handle['job_name']}"


def _prepare(handle: Handle, clusters: str | None) -> str:
    """Sets `$where` to the flag for the clusters that may have the job, or to nothing.

    Without `clusters`, sbatch's output decides, because SBATCH_CLUSTERS also moves a job.
    """
    output = f"{_submission_folder(handle)}/output"
    from_output = f"$(sed -n 's/^[0-9][0-9]*;//p' {output} 2>/dev/null)"
    names = shlex.quote(clusters) if clusters else from_output
    return f"{_UNSET_FILTERS}; names={names}; where=${{names:+--clusters=$names}}"


def _submission_folder(handle: Handle) -> str:
    return f"submission-{handle['attempt']}"

"""The batch script of an attempt, and the options with which it is submitted."""

from pixkiln.model_zoo._job import CHECKPOINT_FOLDER, RESULT_FILE
from pixkiln.tasks._config.targets.hosts import SlurmTarget
from pixkiln.tasks._launch.backends.common import scripts
from pixkiln.tasks._launch.backends.slurm import options
from pixkiln.tasks._launch.jobs import Job

_DEFAULT_CPUS_PER_GPU = 2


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
    gres = options.gres(target)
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
    return _DEFAULT_CPUS_PER_GPU * options.gpus_per_node(target)

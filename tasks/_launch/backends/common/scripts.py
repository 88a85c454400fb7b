"""The shell text that remote nodes run. Only `setup` lines are ever left unquoted."""

import shlex
import zlib

from pixkiln.tasks._config.targets.base import RemoteTarget, ShellTarget
from pixkiln.tasks._launch.command import CODE_FILE, torchrun
from pixkiln.tasks._launch.jobs import Job

_INFINIBAND = {"NCCL_IB_DISABLE": "0", "NCCL_IB_HCA": "mlx5", "NCCL_NET_GDR_LEVEL": "5"}
_PYTHON_CHECK = """
import importlib.util, sys
missing = [name for name in sys.argv[1:] if not importlib.util.find_spec(name)]
if sys.version_info < (3, 10):
    sys.exit("%s is older than 3.10. Correct the target's python or setup." % sys.executable)
if missing:
    sys.exit("%s cannot import %s. Install that there." % (sys.executable, ", ".join(missing)))
"""


def path_word(path: str) -> str:
    return f"~/{shlex.quote(path[2:])}" if path.startswith("~/") else shlex.quote(path)


def environment(target: RemoteTarget) -> list[str]:
    variables = (_INFINIBAND if target.infiniband else {}) | target.env
    lines = ["cd"] if isinstance(target, ShellTarget) else []  # A pod has its working_dir.
    for line in target.setup:
        complaint = shlex.quote(f"This setup line failed: {line}")
        lines += [f"{{ {line}", f"}} || {{ echo {complaint} >&2; exit 1; }}"]
    return lines + [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]


def in_python(target: RemoteTarget, code: str, *arguments: str) -> str:
    """A command that runs `code` as the ranks would be run."""
    call = f"{path_word(target.python)} {shlex.join(['-c', code, *arguments])}"
    return shlex.join(["bash", "-lc", "\n".join([*environment(target), call])])


def python_check(target: RemoteTarget, packages: list[str]) -> str:
    return in_python(target, _PYTHON_CHECK, *packages)


def inline_python_check(packages: list[str]) -> str:
    """The same, for a script that has begun with `opening`."""
    return f'"$python" {shlex.join(["-c", _PYTHON_CHECK, *packages])} || exit'


def opening(target: RemoteTarget, attempt: int) -> list[str]:
    """The first argument is the job's folder. The exit status is left in a file there."""
    return [
        "#!/bin/bash -l",
        "job=$1 node=$2; set --",
        f'rm -f "$job/exit-{attempt}"',
        f"""trap 'echo $? >"$job/exit-{attempt}"' EXIT""",
        *environment(target),
        f"python=$(type -P {path_word(target.python)}) || {{ echo 'No such python.'; exit 1; }}",
        '[[ $python = /* ]] || python="$PWD/$python"',
        'cd "$job" || exit',
        f'export PYTHONPATH="$job/{CODE_FILE}${{PYTHONPATH:+:$PYTHONPATH}}"',
    ]


def node_command(target: RemoteTarget, job: Job, nodes: int, processes: int, more: str) -> str:
    """`more` is shell text that gives at least --names and --first."""
    token = f"{job.record.key}-{job.record.attempts}"
    options = {
        "token": token,
        "port": 20_000 + zlib.crc32(token.encode()) % 10_000,  # Below those that Linux hands out.
        "wanted": f"wanted-{job.record.attempts}",
        "processes": processes,
        "start-seconds": target.start_seconds,
        "reattach-seconds": target.reattach_seconds,
    }
    flags = shlex.join(f"--{name}={value}" for name, value in options.items())
    command = shlex.join(torchrun("", ".", processes, nodes)[1:])
    return f'"$python" -m pixkiln.model_zoo._node {more} \\\n  {flags} \\\n  -- "$python" {command}'

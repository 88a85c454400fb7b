"""The shell scripts that remote nodes run. All settings are quoted, except the `setup` lines."""

import shlex
import zlib

from pixkiln.tasks.config.targets.base import RemoteTarget, ShellTarget
from pixkiln.tasks.jobs.jobs import Job
from pixkiln.tasks.jobs.launcher import CODE_FILE, torchrun

_INFINIBAND_VARIABLES = {"NCCL_IB_DISABLE": "0", "NCCL_NET_GDR_LEVEL": "5"}
# These are below the ephemeral ports, which Linux assigns to outgoing connections.
_RENDEZVOUS_PORTS = range(20_000, 30_000)
_PYTHON_CHECK = """
import importlib.util, platform, sys
python = "%s on %s" % (sys.executable, platform.node())
missing = [name for name in sys.argv[1:] if not importlib.util.find_spec(name)]
if sys.version_info < (3, 10):
    sys.exit("%s is older than 3.10. Correct the target's python or setup." % python)
if missing:
    sys.exit("%s cannot import %s. Install that there." % (python, ", ".join(missing)))
"""


def quote_path(path: str) -> str:
    """Quote a path for the shell, but let the shell expand a leading `~/`."""
    if path.startswith("~/"):
        return "~/" + shlex.quote(path.removeprefix("~/"))
    return shlex.quote(path)


def _environment_lines(target: RemoteTarget) -> list[str]:
    """Shell lines that run the target's `setup` and export its variables."""
    lines = []
    if isinstance(target, ShellTarget):  # Start in the home folder. A pod has its working_dir.
        lines.append("cd")
    for setup_line in target.setup:
        message = shlex.quote(f"This setup line failed: {setup_line}")
        # The brace is closed on a line of its own, because the setup line may end in a comment.
        lines.append(f"{{ {setup_line}")
        lines.append(f"}} || {{ echo {message} >&2; exit 1; }}")
    if target.infiniband:  # A value from the site's profile or modules stays.
        for name, value in _INFINIBAND_VARIABLES.items():
            lines.append(f'export {name}="${{{name}:-{value}}}"')
    for name, value in target.env.items():
        lines.append(f"export {name}={shlex.quote(value)}")
    return lines


def python_command(target: RemoteTarget, code: str, *arguments: str) -> str:
    """A command that runs `code` with the interpreter and the environment of the ranks."""
    call = f"{quote_path(target.python)} {shlex.join(['-c', code, *arguments])}"
    script = "\n".join([*_environment_lines(target), call])
    return shlex.join(["bash", "-lc", script])


def python_check(target: RemoteTarget, packages: list[str]) -> str:
    """A command that fails if the node's Python is too old or lacks one of the packages."""
    return python_command(target, _PYTHON_CHECK, *packages)


def inline_python_check(packages: list[str]) -> str:
    """The check of `python_check`, as a line for a script that starts with `script_header`."""
    return f'"$python" {shlex.join(["-c", _PYTHON_CHECK, *packages])} || exit'


def script_header(target: RemoteTarget, attempt: int) -> list[str]:
    """The first lines of an attempt's script, whose arguments are the job's folder and the node.

    They set `$job`, `$node` and `$python`, and make the script write its exit code to a file.
    """
    no_python = shlex.quote("Python was not found. Correct python or setup in the target.")
    return [
        "#!/bin/bash -l",
        "job=$1 node=$2; set --",
        f'rm -f "$job/exit-{attempt}"',
        f"""trap 'echo $? >"$job/exit-{attempt}"' EXIT""",
        *_environment_lines(target),
        f"python=$(type -P {quote_path(target.python)}) || {{ echo {no_python}; exit 1; }}",
        '[[ $python = /* ]] || python="$PWD/$python"',
        'cd "$job" || exit',
        f'export PYTHONPATH="$job/{CODE_FILE}${{PYTHONPATH:+:$PYTHONPATH}}"',
    ]


def node_command(
    target: RemoteTarget, job: Job, nodes: int, processes: int, backend_flags: str
) -> str:
    """The command that runs torchrun on one node, under the watchdog of `model_zoo.node`.

    `backend_flags` is shell text, and must give at least --names and --first.
    """
    token = f"{job.record.key}-{job.record.attempts}"
    port = _RENDEZVOUS_PORTS[zlib.crc32(token.encode()) % len(_RENDEZVOUS_PORTS)]
    options = {
        "token": token,
        "port": port,
        "wanted": f"wanted-{job.record.attempts}",
        "processes": processes,
        "start-seconds": target.start_seconds,
        "reattach-seconds": target.reattach_seconds,
    }
    flags = shlex.join(f"--{name}={value}" for name, value in options.items())
    if target.infiniband:
        flags += " --infiniband"
    # The interpreter is left out here, because "$python" must stay a shell variable.
    _, *torchrun_arguments = torchrun("python", ".", processes, nodes)
    return (
        f'"$python" -m pixkiln.model_zoo.node {backend_flags} \\\n'
        f"  {flags} \\\n"
        f'  -- "$python" {shlex.join(torchrun_arguments)}'
    )

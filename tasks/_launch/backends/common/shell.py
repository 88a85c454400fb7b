"""Shell scripts, run on this machine or through the system's `ssh`."""

import atexit
import io
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext, suppress
from functools import cache, cached_property, partial
from itertools import islice
from pathlib import Path
from typing import IO, cast

from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.model_zoo._events import strip_control_characters

_MARK = "pixkiln-output-follows"
MOST_OUTPUT_BYTES = 2**26
_SSH_FAILED = 255
_ANSWER_SECONDS = 180
_DEFAULTS = (
    *("BatchMode=yes", "PasswordAuthentication=no", "KbdInteractiveAuthentication=no"),
    *("ConnectTimeout=10", "ServerAliveInterval=5", "ServerAliveCountMax=3", "RequestTTY=no"),
)
_REFUSALS = {
    r"IDENTIFICATION HAS CHANGED": "its host key has changed. If you expect that, remove the old "
    "one with ssh-keygen -R",
    r"Host key verification failed": "its host key is not known. Connect once by hand",
    r"Permission denied \(": "it accepts none of your keys. pixkiln never uses a password",
}


class UnreachableError(PixkilnError):
    """A host gave no answer. It may yet."""


@cache
def _sockets() -> str:
    folder = tempfile.mkdtemp(dir="/tmp")  # A socket's path must be short.
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _end(process: "subprocess.Popen[bytes]") -> None:
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


class Shell:
    """Each script starts in the home folder. `login` None is this machine."""

    def __init__(self, login: str | None, options: Sequence[str] = ()) -> None:
        self.name, self._login, self._options = login or "this machine", login, list(options)

    @cached_property
    def settings(self) -> dict[str, str]:
        """What the user's SSH configuration says of the host. Nothing is contacted."""
        if not shutil.which("ssh"):
            raise PixkilnError("This target needs ssh on the worker. Install an OpenSSH client.")
        command = ["ssh", *self._options, "-G", "--", self.name]
        done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        if done.returncode:
            raise PixkilnError(f"ssh refuses the settings for {self.name}: {done.stderr.strip()}")
        return dict(line.partition(" ")[::2] for line in done.stdout.splitlines())

    def _command(self, script: str) -> list[str]:
        command = ["bash", "-c", f"echo; echo {_MARK}; umask 077; {script}"]
        if not self._login:
            return command
        strict = "yes" if self.settings.get("stricthostkeychecking") == "true" else "accept-new"
        ours = [*_DEFAULTS, f"StrictHostKeyChecking={strict}"]
        if "controlpath" not in self.settings:  # One connection serves all the polls.
            ours += ["ControlMaster=auto", f"ControlPath={_sockets()}/%C", "ControlPersist=10"]
        flags = [word for option in ours for word in ("-o", option)]
        return ["ssh", *flags, *self._options, "--", self._login, shlex.join(command)]

    def run(self, script: str, send: bytes | Path = b"", into: Path | None = None) -> bytes:
        """Returns the output, unless that goes `into` a file."""
        with ExitStack() as stack:
            errors, given = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))
            if isinstance(send, bytes):
                os.pwrite(given.fileno(), send, 0)
            process = subprocess.Popen(
                self._command(script),
                cwd=Path.home(),
                stdin=given if isinstance(send, bytes) else stack.enter_context(send.open("rb")),
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,  # Ctrl-C must leave the connection for stopping the job.
            )
            stack.enter_context(process)
            stack.callback(_end, process)
            overdue = threading.Timer(_ANSWER_SECONDS, _end, [process])
            stack.callback(overdue.cancel)
            if isinstance(send, bytes) and not into:  # A transfer takes as long as it takes.
                overdue.start()
            output = self._read(process, into)
            if not process.wait():
                return output
            if process.returncode == -signal.SIGKILL:
                raise UnreachableError(f"{self.name} gave no answer in {_ANSWER_SECONDS} s")
            errors.seek(0)
            said = strip_control_characters(errors.read(2**20).decode(errors="replace"))
            raise self._error(process.returncode, said.strip())

    def _read(self, process: "subprocess.Popen[bytes]", into: Path | None) -> bytes:
        """The host may be a stranger's, so it gets to fill neither the memory nor the disk."""
        stream, output = cast(IO[bytes], process.stdout), io.BytesIO()
        greeting = islice(iter(partial(stream.readline, 4096), b""), 1000)  # From a login script.
        if f"{_MARK}\n".encode() not in greeting:
            return b""
        most = shutil.disk_usage(into.parent).free // 2 if into else MOST_OUTPUT_BYTES
        with into.open("wb") if into else nullcontext(output) as file:
            while piece := stream.read(2**20):
                file.write(piece)
                if file.tell() > most:
                    raise PixkilnError(f"{self.name} sent more than the {most:,} bytes allowed.")
        return output.getvalue()

    def _error(self, status: int, text: str) -> PixkilnError:
        if not self._login or status != _SSH_FAILED:
            return PixkilnError(f"On {self.name}: {text[-2000:] or f'status {status}'}")
        for sign, reason in _REFUSALS.items():
            if re.search(sign, text):
                return PixkilnError(f"Cannot log in to {self.name}: {reason}.")
        cause = text.splitlines()[-1] if text else "the connection broke"
        return UnreachableError(f"{self.name} cannot be reached ({cause})")

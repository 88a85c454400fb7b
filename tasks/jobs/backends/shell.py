"""Running shell scripts, on this machine or through the system's `ssh`."""

import atexit
import io
import os
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import IO, cast

from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.model_zoo.events import strip_control_characters

MAX_OUTPUT_BYTES = 2**26
_CHUNK_BYTES = 2**20
_TIMEOUT_SECONDS = 180

# A login script may print a banner. This line separates that from the script's own output.
_OUTPUT_MARKER = "pixkiln-output-follows"
_MAX_BANNER_LINES = 1000
_MAX_BANNER_LINE_BYTES = 4096

_SSH_ERROR_STATUS = 255
_SSH_DEFAULTS = (
    "BatchMode=yes",
    "PasswordAuthentication=no",
    "KbdInteractiveAuthentication=no",
    "ServerAliveInterval=5",
    "ServerAliveCountMax=3",
    "RequestTTY=no",
    "RemoteCommand=none",
)
# The login shell, which may be tcsh or fish, parses the command first. No shell changes these
# bytes inside single quotes. bash's printf restores the others, which are sent as \xHH.
_SAFE_BYTES = frozenset(range(0x20, 0x7F)) - frozenset(b"'!\\")
_DECODE_AND_RUN = """bash -c 'eval "$(printf %b "$@")"' bash"""
_MAX_WORD_BYTES = 250
"""csh limits the length of a word."""
# What ssh prints for a failure that a retry cannot cure, and the reason that the user is given.
_LOGIN_FAILURES = {
    "IDENTIFICATION HAS CHANGED": (
        "its host key has changed. If you expect that, remove the old one with ssh-keygen -R"
    ),
    "Host key verification failed": "its host key is not known. Connect once with ssh to accept it",
    "Permission denied (": (
        "it accepts none of your keys. pixkiln never enters a password or a one-time code. "
        "If the site needs one, log in by hand with ControlMaster, and leave that connection open"
    ),
}


Input = bytes | Iterator[bytes]
"""A script's standard input. A file comes in chunks, because it can be any size."""


class UnreachableError(PixkilnError):
    """A host did not answer. A later try may succeed."""


class Shell:
    """Runs each script in the home folder of `login`, or of this machine if that is None."""

    def __init__(self, login: str | None, ssh_options: Sequence[str] = ()) -> None:
        self.name = login or "this machine"
        self._login = login
        self._ssh_options = list(ssh_options)

    @cached_property
    def ssh_config(self) -> dict[str, str]:
        """The user's SSH configuration for this host. Reading it makes no connection."""
        if not shutil.which("ssh"):
            raise PixkilnError("This target needs ssh on the worker. Install an OpenSSH client.")
        command = ["ssh", *self._ssh_options, "-G", "--", self.name]
        process = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        if process.returncode:
            reason = process.stderr.strip()
            raise PixkilnError(f"ssh refuses the settings for {self.name}: {reason}")
        config = {}
        for line in process.stdout.splitlines():
            key, _, value = line.partition(" ")
            config[key] = value
        return config

    def run(self, script: str, stdin: Input = b"", output_file: Path | None = None) -> bytes:
        """Returns the script's output, unless that is written to `output_file`."""
        with ExitStack() as stack:
            stderr = stack.enter_context(tempfile.TemporaryFile())
            process = subprocess.Popen(
                self._command(script),
                cwd=Path.home(),
                stdin=stack.enter_context(_open_input(stdin)),
                stdout=subprocess.PIPE,
                stderr=stderr,
                # Ctrl-C must not close the connection, which is then needed to stop the job.
                start_new_session=True,
            )
            stack.enter_context(process)
            stack.callback(_kill_group, process)

            timed_out = threading.Event()

            def time_out() -> None:
                timed_out.set()
                _kill_group(process)

            is_file_transfer = not isinstance(stdin, bytes) or output_file is not None
            if not is_file_transfer:  # A transfer has no timeout, because a file can be any size.
                timer = threading.Timer(_TIMEOUT_SECONDS, time_out)
                stack.callback(timer.cancel)
                timer.start()

            output = self._read_output(cast(IO[bytes], process.stdout), output_file)
            status = process.wait()
            if status and timed_out.is_set():
                raise UnreachableError(f"{self.name} gave no answer in {_TIMEOUT_SECONDS} s")
            if status:
                raise self._error_for(status, stderr)
            return output

    def _command(self, script: str) -> list[str]:
        script = f"echo; echo {_OUTPUT_MARKER}; umask 077; {script}"
        if not self._login:
            return ["bash", "-c", script]
        # ssh keeps the first value that it gets for an option, so the user's come first.
        flags = [*self._ssh_options, *self._default_flags()]
        return ["ssh", *flags, "--", self._login, _for_any_login_shell(script)]

    def _default_flags(self) -> list[str]:
        options = list(_SSH_DEFAULTS)
        # These give way to the user's configuration files too.
        if self.ssh_config.get("stricthostkeychecking") == "ask":
            options.append("StrictHostKeyChecking=accept-new")
        if self.ssh_config.get("connecttimeout") == "none":
            options.append("ConnectTimeout=10")
        if "controlpath" not in self.ssh_config:  # Let all polls share one connection.
            control_path = f"{_socket_folder()}/%C"
            options += ["ControlMaster=auto", f"ControlPath={control_path}", "ControlPersist=10"]
        flags = []
        for option in options:
            flags += ["-o", option]
        return flags

    def _read_output(self, stream: IO[bytes], output_file: Path | None) -> bytes:
        """The host may be untrusted, so its output must fill neither the memory nor the disk."""
        if not _skip_banner(stream):
            return b""
        if output_file:
            max_bytes = shutil.disk_usage(output_file.parent).free // 2
            with output_file.open("wb") as file:
                self._copy_at_most(stream, file, max_bytes)
            return b""
        buffer = io.BytesIO()
        self._copy_at_most(stream, buffer, MAX_OUTPUT_BYTES)
        return buffer.getvalue()

    def _copy_at_most(self, source: IO[bytes], destination: IO[bytes], max_bytes: int) -> None:
        while chunk := source.read(_CHUNK_BYTES):
            destination.write(chunk)
            if destination.tell() > max_bytes:
                raise PixkilnError(f"{self.name} sent more than the {max_bytes:,} bytes allowed.")

    def _error_for(self, status: int, stderr: IO[bytes]) -> PixkilnError:
        if status < 0:
            program = f"ssh to {self.name}" if self._login else "a shell on this machine"
            cause = signal.strsignal(-status)
            return UnreachableError(f"{program} was ended by signal {-status} ({cause})")
        stderr.seek(0)
        text = stderr.read(_CHUNK_BYTES).decode(errors="replace")
        text = strip_control_characters(text).strip()

        is_ssh_error = self._login and status == _SSH_ERROR_STATUS
        if not is_ssh_error:
            reason = text[-2000:] if text else f"status {status}"
            return PixkilnError(f"On {self.name}: {reason}")
        for ssh_message, reason in _LOGIN_FAILURES.items():
            if ssh_message in text:
                return PixkilnError(f"Cannot log in to {self.name}: {reason}.")
        cause = text.splitlines()[-1] if text else "the connection broke"
        return UnreachableError(f"{self.name} cannot be reached ({cause})")


def _for_any_login_shell(script: str) -> str:
    """A command of one line that runs the script in bash."""
    data = os.fsencode(script)
    words = []
    for start in range(0, len(data), _MAX_WORD_BYTES):
        chunk = data[start : start + _MAX_WORD_BYTES]
        escaped = "".join(chr(byte) if byte in _SAFE_BYTES else f"\\x{byte:02x}" for byte in chunk)
        words.append(f"'{escaped}'")
    return " ".join([_DECODE_AND_RUN, *words])


@cache
def _socket_folder() -> str:
    folder = tempfile.mkdtemp(dir="/tmp")  # A socket's path must be short.
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@contextmanager
def _open_input(content: Input) -> Iterator[IO[bytes]]:
    """The content as a pipe. A thread fills it, because the output must be read meanwhile."""
    read_end, write_end = os.pipe()
    errors: list[Exception] = []

    def fill() -> None:
        with suppress(BrokenPipeError), os.fdopen(write_end, "wb") as pipe:
            try:
                pipe.writelines([content] if isinstance(content, bytes) else content)
            except BrokenPipeError:  # The script has ended early, and its status says why.
                raise
            except Exception as error:
                errors.append(error)

    with os.fdopen(read_end, "rb") as pipe:
        threading.Thread(target=fill, daemon=True).start()
        try:
            yield pipe
        finally:
            if errors:  # This says more than the script's complaint about its short input.
                raise errors[0]


def _skip_banner(stream: IO[bytes]) -> bool:
    """Read up to the marker. Returns False if it does not come."""
    for _ in range(_MAX_BANNER_LINES):
        line = stream.readline(_MAX_BANNER_LINE_BYTES)
        if not line:
            break
        if line == f"{_OUTPUT_MARKER}\n".encode():
            return True
    return False


def _kill_group(process: "subprocess.Popen[bytes]") -> None:
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

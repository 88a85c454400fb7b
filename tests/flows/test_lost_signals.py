"""A stop signal that arrives where Python discards exceptions still stops the command."""

import signal
import subprocess
import sys

import pytest

from tests.support.images import colours, write

# The signal arrives inside a weakref callback, while a step of the flow lists a folder.
COMMAND = """
import os, signal, sys, threading, time, weakref
from pixkiln.deployments.cli import app
from prefect.context import TaskRunContext

class Doomed:
    pass

def signal_in_a_callback(_):
    signal.raise_signal({signal_number})

def list_files(path=".", real=os.scandir):
    if TaskRunContext.get() and threading.current_thread() is threading.main_thread():
        doomed = Doomed()
        reference = weakref.ref(doomed, signal_in_a_callback)
        print("signalling", file=sys.stderr, flush=True)
        del doomed
        time.sleep(20)
        print("still running", file=sys.stderr, flush=True)
        os._exit(0)
    return real(path)

os.scandir = list_files
raise SystemExit(app.main())
"""


@pytest.mark.parametrize(
    ("signal_number", "status"), [(signal.SIGTERM, -signal.SIGTERM), (signal.SIGINT, 130)]
)
def test_a_signal_in_a_weakref_callback_stops_the_run(site, tmp_path, signal_number, status):
    dataset = write(tmp_path / "colours", colours())
    code = COMMAND.format(signal_number=int(signal_number))
    command = [sys.executable, "-c", code, "train", "--dataset", dataset, "--name", "signalled"]
    process = subprocess.run(command, env=site.env | site.addresses, capture_output=True, text=True)
    assert "signalling" in process.stderr and "still running" not in process.stderr
    assert process.returncode == status

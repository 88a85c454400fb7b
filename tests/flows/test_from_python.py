"""Flows that a script calls, in a shell without the `export` line that `up` prints."""

import json

import pytest

from tests.support.images import colours, write
from tests.support.site import Site

SCRIPT = """
import json, os, sys
import psutil
from pixkiln.flows import train

def servers():
    return {name: value for name, value in os.environ.items() if name.endswith(("_URL", "_URI"))}

before = servers()
runs = [train(sys.argv[1], dry_run=True, return_state=True) for _ in range(2)]
children = [" ".join(child.cmdline()) for child in psutil.Process().children(recursive=True)]
print(json.dumps({
    "runs": [str(state.state_details.flow_run_id) for state in runs],
    "states": [state.name for state in runs],
    "servers": [command for command in children if "prefect" in command],
    "environment_is_kept": servers() == before,
    "telemetry_is_off": os.environ.get("DO_NOT_TRACK") == "1",
}))
"""


def call_script(site, folder):
    data = write(folder / "scripted", colours())
    done = site.call("python", "-c", SCRIPT, data)
    seen = json.loads(done.stdout.splitlines()[-1])
    assert seen["states"] == ["Skipped", "Skipped"] and seen["servers"] == []
    assert seen["environment_is_kept"] and seen["telemetry_is_off"]
    assert "Traceback" not in done.stderr
    return seen["runs"]


def test_a_script_uses_the_running_stack(site, tmp_path):
    for run in call_script(site, tmp_path):
        assert site.state(run)["name"] == "Skipped"


@pytest.mark.full
def test_without_a_stack_a_script_uses_a_server_that_ends_with_each_call(tmp_path):
    site = Site(tmp_path)
    del site.env["DO_NOT_TRACK"]
    call_script(site, tmp_path)
    assert not site.processes()
    assert (site.home / "prefect/prefect.db").exists()
    assert not (tmp_path / "profiles/prefect.db").exists()

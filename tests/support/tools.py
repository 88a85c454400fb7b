"""The environments of other people's tools, which `make test-tools` installs."""

from pathlib import Path

_TOOLS = Path(__file__).parents[2] / ".tools"


def tool_python(need, name):
    need((_TOOLS / name / ".installed").exists(), f"{name}, from `make test-tools`")
    return _TOOLS / name / "bin/python"

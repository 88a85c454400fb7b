import pytest

from pixkiln.model_zoo.trainer import progress


@pytest.fixture
def heartbeat_at_each_step(monkeypatch):
    """The trainer then checks for a stop request, and for a due checkpoint, after every step."""
    monkeypatch.setattr(progress, "_INTERVAL_SECONDS", 0)

import pytest

from tests.support.constants import set_constants


@pytest.fixture
def heartbeat_at_each_step(monkeypatch):
    """The trainer then checks for a stop request, and for a due checkpoint, after every step."""
    set_constants(monkeypatch, trainer_heartbeat_seconds=0)

"""A Prefect server that limits the rate of requests, or refuses the credentials."""

from types import SimpleNamespace
from uuid import uuid4

import pytest
import tenacity

from pixkiln.deployments.stack.connect import check_prefect
from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.tasks.orchestration import shards
from pixkiln.tasks.orchestration.client import wait_for_prefect
from tests.support.prefect_stub import CLOUD_PATH, prefect_stub


def test_a_rate_limit_is_waited_out_for_as_long_as_the_server_asks(monkeypatch):
    waits = []
    monkeypatch.setattr(tenacity.nap, "time", SimpleNamespace(sleep=waits.append))
    with prefect_stub(429, 429) as requests:
        check_prefect()
    assert (waits, len(requests)) == ([7, 7], 3)


@pytest.mark.parametrize(
    ("path", "status", "advice"),
    [
        (CLOUD_PATH, 401, "Check PREFECT_API_KEY."),
        ("/api", 401, "Check PREFECT_API_AUTH_STRING."),
        ("/wrong", 404, "Check PREFECT_API_URL."),
        ("/api", 500, "Try again later."),
    ],
)
def test_a_refusal_names_the_setting_that_applies(path, status, advice):
    with prefect_stub(status, path=path), pytest.raises(PixkilnError) as failure:
        check_prefect()
    assert str(failure.value).startswith("Prefect at http://127.0.0.1:")
    assert str(failure.value).endswith(advice)


@pytest.mark.parametrize("status", [401, 429])
def test_a_server_that_refuses_is_not_polled_as_if_it_were_down(status):
    with prefect_stub(status) as requests:
        wait_for_prefect(30)
    assert requests == ["/health"]


def test_one_poll_of_the_most_shards_takes_two_requests():
    runs = [SimpleNamespace(id=uuid4()) for _ in range(255)]
    with prefect_stub() as requests:
        shards._refresh_states(runs)
    assert requests == ["/flow_runs/filter"] * 2

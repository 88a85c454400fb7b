"""The scaling table of `pixkiln doctor`, from rates that are made up."""

import pytest

from pixkiln.deployments.doctor import trial

IMAGES_PER_SECOND = {(1, 1): 100, (1, 2): 180, (2, 2): 300, (3, 2): 360}


def test_efficiency_compares_each_ranks_rate_with_that_of_one_rank_alone(monkeypatch):
    def run_trial(_launcher, nodes, processes, events, **_):
        rate = IMAGES_PER_SECOND[nodes, processes]
        warm_up = 1
        for measured in (warm_up, rate - 5, rate, rate + 50):
            events.append({"kind": "metrics", "values": {"images_per_second": measured}})

    monkeypatch.setattr(trial, "run_trial", run_trial)
    rows = list(trial.measure_scaling(None, 3, 2))
    assert [(row.nodes, row.ranks) for row in rows] == [(1, 1), (1, 2), (2, 4), (3, 6)]
    assert [row.images_per_second for row in rows] == [100, 180, 300, 360]
    assert [row.efficiency for row in rows] == pytest.approx([1, 0.9, 0.75, 0.6])

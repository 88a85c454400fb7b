"""What a run shows while the features of `head_only` are computed."""

import itertools
import time
from types import SimpleNamespace

from pixkiln.model_zoo.events import parse
from pixkiln.model_zoo.networks.heads import SplitNetwork
from pixkiln.tasks.orchestration.live import show_feature_progress
from pixkiln.tasks.runtime import progress
from tests.support.jobs import events_in, make_job, train_in_process


def test_features_show_progress_and_their_time_is_not_that_of_the_steps(
    tmp_path, monkeypatch, capfd, run_log
):
    real_clock = time.monotonic
    real_extract = SplitNetwork.features
    skipped = SimpleNamespace(seconds=0)

    def extract_for_an_hour(*arguments):
        skipped.seconds += 3600
        return real_extract(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(SplitNetwork, "features", extract_for_an_hour)
        patch.setattr(time, "monotonic", lambda: real_clock() + skipped.seconds)
        train_in_process(make_job(tmp_path, "finetune", network="simple_cnn", head_only=True))
    events = events_in(capfd.readouterr().out)
    speeds = [event.get("values", {}).get("images_per_second") for event in events]
    assert min(filter(None, speeds)) > 0.1  # An hour in a step would give 24 / 3600.

    clock = itertools.count(100, 20)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    passed_on = []
    with show_feature_progress(passed_on.append) as on_event:
        for event in [{**event, "replayed": True} for event in events] + events:
            on_event(event)
    assert len(passed_on) == 2 * len(events)
    announcement, first, last = run_log
    assert announcement.startswith("Computing the features of 120 images")
    assert first.startswith("Computing features: 96 of 120 images") and first.endswith(" left")
    assert last.startswith("Computing features: 120 of 120 images")


def test_a_count_beyond_the_total_is_no_event():
    line = '@pixkiln {"kind": "features", "time": 1, "done": DONE, "total": 9}'
    assert parse(line.replace("DONE", "9"))
    assert parse(line.replace("DONE", "10")) is None

from pixkiln.tasks.runtime.progress import ProgressRate


def test_the_rate_after_a_resume_counts_only_the_new_steps(monkeypatch):
    clock = iter([100, 110])
    monkeypatch.setattr("pixkiln.tasks.runtime.progress.time.monotonic", lambda: next(clock, 110))
    rate = ProgressRate(1000, "steps")
    assert rate(500) == "500 of 1,000 steps"
    assert rate(550) == "550 of 1,000 steps, 5.0 a second, 0:01:30 left"

"""Three weekly rounds of predict, correct and retrain, with the inbox wiped between them."""

import shutil
from pathlib import Path

from pixkiln import flows
from pixkiln.tasks.registry.label_run import label_cache
from pixkiln.tasks.registry.registry import Registry
from tests.support.commands import command_json
from tests.support.images import colours, picture, write
from tests.support.labels import add, write_table
from tests.support.predictions import rows_in
from tests.support.site import wait_for

NAME = "weekly"
MODELS = """
[models.weekly]
dataset = "tiles"
recipe = "sprint"
image_size = 16
epochs = 4
batch_size = 16
min_gain = -1
retrain_after_labels = 20
"""


def test_the_first_weeks_corrections_still_count_in_the_third(site, tmp_path):
    data = write(tmp_path / "tiles", colours(each=40, first=40))
    inbox, output = tmp_path / "inbox", tmp_path / "predictions.csv"
    write(tmp_path, {"models.toml": MODELS.encode()})
    command_json("deploy", "--models", tmp_path / "models.toml")
    deployment = site.deployment(f"train/{NAME}")

    def scheduled_training():
        return flows.train(**deployment["parameters"])

    def runs():
        of_deployment = {"deployments": {"id": {"any_": [deployment["id"]]}}}
        return [run["id"] for run in site.api("POST", "/flow_runs/filter", of_deployment)]

    def predict(week, *colours):
        """Refill the inbox under the same names. Returns the result, and each path's colour."""
        shutil.rmtree(inbox, ignore_errors=True)
        write(inbox, {f"{n}.png": picture(100 * week + n, c) for n, c in enumerate(colours)})
        result = flows.predict(str(inbox), model=NAME, output=str(output), append=True)
        return result, {str(inbox / f"{n}.png"): colour for n, colour in enumerate(colours)}

    def fill_in(table, truth, count=None):
        rows = rows_in(table)[:count]
        filled = [row | {"label": truth[row["path"]]} for row in rows]
        return write_table(tmp_path / "filled.csv", filled)

    def manifest():
        champion = Registry().require(NAME, "champion")
        return {e.digest.hex(): e for e in Registry().manifest(champion) if e.status == "used"}

    assert scheduled_training().promoted

    # Week 1: green tiles appear. The second batch brings the count to 20, which retrains once.
    result, truth = predict(1, *["green"] * 24)
    first_week = [row["sha256"][:32] for row in rows_in(result.to_label)]
    shutil.rmtree(inbox)
    add(NAME, fill_in(result.to_label, truth, 12), "--new-class", "green")
    assert site.announced(NAME).count(("labelled", "1")) == 0
    for _ in range(2):
        add(NAME, fill_in(result.to_label, truth))
    (run,) = wait_for(runs, what="retraining after labels")
    assert site.finish(run)["name"] == "Completed", site.log(run)
    assert Registry().require(NAME, "champion").number == 2
    assert scheduled_training().skipped

    # Week 2: a test label is wrongly "corrected", through the deployment's flow.
    result, truth = predict(2, "red", "blue", "green")
    add(NAME, fill_in(result.to_label, truth))
    tested = next(e for e in manifest().values() if (e.split, e.label) == ("test", "red"))
    mistake = write_table(tmp_path / "mistake.csv", [(data / tested.file.name, "blue")])
    wrong = flows.add_labels(NAME, source=str(mistake), by="lead")
    second = scheduled_training()
    comparison = second.comparison
    assert second.promoted and second.stored_labels == 28
    assert comparison.champion == comparison.candidate == (comparison.count - 1) / comparison.count
    assert flows.undo_labels(NAME, batch=wrong.batch) == 1

    # Week 3: an audit, labelled after the inbox, the lists and the cached copies have gone.
    _, truth = predict(3, *["red", "blue", "green"] * 4)
    audit = flows.sample_labels(NAME, predictions=str(output), output=str(tmp_path / "audit.csv"))
    for folder in (inbox, Path(f"{output}.pixkiln"), label_cache()):
        shutil.rmtree(folder)
    add(NAME, fill_in(audit.output, truth))
    (status,) = flows.status(NAME).models
    assert (audit.size, status.audited_accuracy, status.audit.problem) == (12, 1, None)

    third = scheduled_training()
    assert (third.promoted, third.accuracy, third.stored_labels) == (True, 1, 39)
    entries = manifest()
    assert [(entries[d].label, entries[d].split) for d in first_week] == [("green", "train")] * 24
    assert "Stored labels used" in (site.home / f"jobs/{third.job_id}/report.html").read_text()
    assert len(flows.list_labels(NAME).labels) == 40
    assert runs() == [run]

    write(tmp_path, {"models.toml": b"[models]"})
    command_json("deploy", "--models", tmp_path / "models.toml")

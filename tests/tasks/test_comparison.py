"""Two models on the same unseen images."""

import pytest
import torch

from pixkiln.model_zoo.card import pack_seen, read_card
from pixkiln.model_zoo.errors import InputError
from pixkiln.model_zoo.model.weights import read_model, write_model
from pixkiln.tasks.config.settings import Limits
from pixkiln.tasks.data.prepared import build_dataset, split_digests
from pixkiln.tasks.evaluation.comparison import compare, write_comparison
from pixkiln.tasks.registry.references import resolve_model
from pixkiln.tasks.reports.evaluation import comparison_page, describe_comparison
from pixkiln.tasks.reports.pages import as_html
from tests.support.calibrated import CLASSES, finished_job, swatch, swatch_dataset
from tests.support.commands import command_json, run_command
from tests.support.data import look
from tests.support.images import write
from tests.support.models import make_model
from tests.support.pages import Page
from tests.support.predictions import rows_in
from tests.support.site import DEAD_ADDRESS

pytestmark = pytest.mark.usefixtures("home")


def models(tmp_path, data, seen=()):
    """One that is always right, and one that never says red and has seen other images."""
    good = finished_job(tmp_path, data) / "model"
    _, weights = read_model(good)
    weights["2.bias"] = torch.tensor([0.0, 0.0, -9.0])
    write_model(tmp_path / "blind", read_card(good), weights, pack_seen(seen))
    return resolve_model(str(good)), resolve_model(str(tmp_path / "blind"))


def test_only_images_that_are_new_to_both_count_and_the_gain_is_the_candidates(tmp_path):
    data = swatch_dataset(tmp_path / "data", each=60)
    test_digests = split_digests(data, "test")
    good, blind = models(tmp_path, data, seen=test_digests[:5])
    result, differences = compare(good, blind, data, "accuracy", Limits())

    reds = result.per_class["red"]["count"]
    assert (result.count, result.left_out) == (len(test_digests) - 5, 185 - len(test_digests))
    assert (result.fixed, result.broken) == (0, reds)
    assert result.gain == pytest.approx(-reds / result.count)
    assert result.interval[0] < result.gain < result.interval[1] < 0
    assert [change["recall_gain"] for change in result.per_class.values()] == [-1, 0, 0]
    assert describe_comparison(result).startswith("The candidate is worse")
    reverse, _ = compare(blind, good, data, "accuracy", Limits())
    assert (reverse.gain, reverse.fixed) == (-result.gain, reds)

    html = as_html("Comparison", comparison_page(result, differences, data))
    write_comparison(tmp_path / "out", differences, html)
    rows = rows_in(tmp_path / "out/differences.csv")
    assert len(rows) == len(Page(html).images) == reds
    assert {(row["path"][:4], row["label"], row["baseline"]) for row in rows} == {
        ("red/", "red", "red")
    }


def test_a_multi_label_image_differs_if_any_of_its_labels_does(tmp_path):
    data = swatch_dataset(tmp_path / "data", [("green",), ("blue", "red")], each=40)
    result, differences = compare(*models(tmp_path, data), data, "macro_f1", Limits())
    assert result.gain == pytest.approx(-1 / 3)
    assert {item.candidate.predicted for item in differences} == {'["blue"]'}
    assert "blue, red" in Page(as_html("", comparison_page(result, differences, data))).texts


def test_models_that_have_seen_every_image_between_them_cannot_be_compared(tmp_path):
    data = swatch_dataset(tmp_path / "data", each=10)
    pair = models(tmp_path, data, seen=split_digests(data, "test"))
    with pytest.raises(InputError, match="None of the 30 images is new to both"):
        compare(*pair, data, "accuracy", Limits())


def test_the_command_refuses_models_without_a_common_class_before_it_reads_the_data(tmp_path):
    first = make_model(tmp_path / "first", classes=("a", "b"))
    second = make_model(tmp_path / "second", classes=("c", "d"))
    dead = {"PREFECT_API_URL": DEAD_ADDRESS}
    refusal = run_command("compare", first, second, "--dataset", tmp_path, status=2, **dead)
    assert "no class in common" in refusal.stderr


def test_copies_in_a_dataset_without_a_test_split_are_duplicates_and_not_trained_on(site, tmp_path):
    pair = models(tmp_path, swatch_dataset(tmp_path / "data", each=10))
    files = {f"{name}/{n}.png": swatch(1000 + n, name) for name in CLASSES for n in range(10)}
    files |= {f"red/copy-{n}.png": files[f"red/{n}.png"] for n in range(4)}
    data = write(tmp_path / "new", files)
    flags = "--dataset", data, "--output", tmp_path / "out"
    result = command_json("compare", *(model.folder for model in pair), *flags)
    assert (result["count"], result["duplicates"], result["left_out"]) == (30, 4, 0)
    page = (tmp_path / "out/comparison.html").read_text()
    assert "4 file(s) are duplicates" in page and "trained on" not in page


def test_a_group_of_which_a_model_has_seen_a_part_does_not_count(tmp_path):
    files = {f"{name}/{n // 5}-{n}.png": swatch(n, name) for name in CLASSES for n in range(10)}
    data = build_dataset(look(write(tmp_path / "data", files), group_by=r"(\w+/\d+)-"))
    model = finished_job(tmp_path, data) / "model"
    seen = pack_seen(split_digests(data, "train")[:1])
    write_model(tmp_path / "early", *read_model(model), seen)
    early = resolve_model(str(tmp_path / "early"))
    result, _ = compare(early, early, data, "accuracy", Limits())
    assert (result.count, result.groups, result.left_out, result.near_duplicates) == (25, 5, 1, 4)

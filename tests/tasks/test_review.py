"""A review, through a backbone that sees only the mean colour of each quarter of an image."""

import json
from contextlib import nullcontext

import pytest
import torch
from PIL import Image

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.config.analysis_parameters import ReviewParameters
from pixkiln.tasks.embeddings.store import EmbeddingStore
from pixkiln.tasks.reports.pages import as_html
from pixkiln.tasks.reports.review import review_page
from pixkiln.tasks.review.files import check_review, write_review
from pixkiln.tasks.review.findings import review_dataset
from pixkiln.tasks.steps.data import fetch_dataset, prepare_review
from tests.support.calibrated import NETWORK, stranger, swatch
from tests.support.constants import set_constants
from tests.support.data import labels, look
from tests.support.images import deep_images, encode, write
from tests.support.pages import Page
from tests.support.predictions import rows_in
from tests.support.scenes import scene, smaller_copy

COLOURS = ("red", "green", "blue")


@pytest.fixture
def review(home, tmp_path):
    """Reviews a dataset into tmp_path/review, and returns the findings."""
    write(home, {"pixkiln.toml": b'networks.colours = "net.py"', "net.py": NETWORK.encode()})
    torch.save({"2.weight": torch.zeros(3, 12), "2.bias": torch.zeros(3)}, home / "net.pth")
    folder = tmp_path / "review"

    def run(dataset, **options):
        defaults = {"model": "colours", "weights": str(home / "net.pth"), "image_size": 64}
        params = ReviewParameters(dataset=str(dataset), output=str(folder), **defaults | options)
        check_review(params)
        findings = review_dataset(prepare_review.fn(fetch_dataset.fn(params.dataset), params))
        write_review(folder, findings, as_html("Review", review_page(findings, folder, 50)))
        return findings

    return run


def swatches(each=30):
    return {f"{name}/{n}.png": swatch(n, name) for name in COLOURS for n in range(each)}


def test_corrected_suspects_relabel_the_dataset_and_uncorrected_ones_change_nothing(
    review, tmp_path
):
    wrong = {"red/=wrong.png": swatch(100, "blue"), "green/[b](x).png": swatch(101, "red")}
    data = write(tmp_path / "data", swatches() | wrong)
    review(data)
    table = tmp_path / "review/suspects.csv"
    rows = rows_in(table)
    found = {row["path"]: row["suggested"] for row in rows}
    assert found == {"red/=wrong.png": "blue", "green/[b](x).png": "red"}
    assert float(rows[0]["confidence"]) >= float(rows[1]["confidence"]) > 0.5
    page = Page((tmp_path / "review/review.html").read_text())
    assert "green/[b](x).png" in page.texts
    assert {image["src"][:16] for image in page.images} == {"data:image/jpeg;"}

    before = labels(look(data))
    assert labels(look(data, extra_dataset=[str(table)])) == before
    table.write_text(table.read_text().replace(",red,blue,", ",blue,blue,"))
    assert labels(look(data, extra_dataset=[str(table)])) == before | {"red/=wrong.png": "blue"}
    with pytest.raises(InputError, match=r"suspects.csv was changed after pixkiln wrote it"):
        review(data)

    (data / "red/=wrong.png").rename(data / "red/renamed.png")
    write(data, {"red/=wrong.png": swatch(500, "red")})
    after = labels(look(data, extra_dataset=[str(table)]))
    assert (after["red/=wrong.png"], after["red/renamed.png"]) == ("red", "blue")


def test_a_correction_reaches_the_right_one_of_two_images_with_the_same_name(review, tmp_path):
    data = write(tmp_path / "data", swatches() | {"red/x.png": swatch(100, "blue")})
    more = write(
        tmp_path / "more", {"red/x.png": swatch(101, "red"), "blue/y.png": swatch(77, "blue")}
    )
    review(data, extra_dataset=[str(more)])
    (row,) = rows_in(tmp_path / "review/suspects.csv")
    assert row["path"] == str(data / "red/x.png")


def test_copies_of_a_wrong_label_do_not_vouch_for_each_other(review, tmp_path):
    files = {f"{name}/{n}.png": scene(n, name) for name in COLOURS for n in range(20)}
    original = scene(50, "blue")
    copies = {f"red/copy{n}.jpg": smaller_copy(original, quality=70 + n) for n in range(25)}
    findings = review(write(tmp_path / "data", files | copies))
    assert {suspect.entry.file.name for suspect in findings.suspects} >= copies.keys()


def test_near_duplicates_across_labels_and_splits_come_first(review, tmp_path):
    files = {f"train/{name}/{n}.png": scene(n, name) for name in COLOURS for n in range(8)}
    files |= {
        "train/blue/same.jpg": smaller_copy(scene(0, "blue")),
        "test/green/leak.jpg": smaller_copy(scene(1, "green")),
        "train/green/exact.png": scene(2, "red"),
    }
    findings = review(write(tmp_path / "data", files))
    rows = rows_in(tmp_path / "review/near_duplicates.csv")
    assert {row["path"]: row["group"] for row in rows} == {
        **dict.fromkeys(["train/green/exact.png", "train/red/2.png"], "1"),
        **dict.fromkeys(["test/green/leak.jpg", "train/green/1.png"], "2"),
        **dict.fromkeys(["train/blue/same.jpg", "train/blue/0.png"], "3"),
    }
    crossings = [(group.crosses_labels, group.crosses_splits) for group in findings.duplicates]
    assert crossings == [(True, False), (False, True), (False, False)]


def test_16_bit_copies_under_two_labels_are_shown_with_their_own_pixels(review, tmp_path):
    files = deep_images()
    files |= {"bright/copy.png": files["dark/0.png"], "dark/copy.png": files["bright/0.png"]}
    findings = review(write(tmp_path / "data", files))
    is_bright = {
        entry.file.name: (number, findings.pixels(entry).mean() > 128)
        for number, group in enumerate(findings.duplicates)
        for entry in group.entries
    }
    assert is_bright == {
        **dict.fromkeys(["bright/0.png", "dark/copy.png"], (0, True)),
        **dict.fromkeys(["dark/0.png", "bright/copy.png"], (1, False)),
    }


def test_an_image_unlike_all_others_is_an_outlier_even_with_its_copies(review, tmp_path):
    strangers = {f"red/odd{n}.jpg": smaller_copy(stranger(), 1, 90 + n) for n in range(5)}
    review(write(tmp_path / "data", swatches() | strangers))
    assert {row["path"] for row in rows_in(tmp_path / "review/outliers.csv")} == strangers.keys()


def test_test_labels_are_judged_but_teach_nothing(review, tmp_path):
    train = {f"train/{name}": content for name, content in swatches(10).items()}
    swapped = {f"test/red/{n}.png": swatch(n, "blue") for n in range(100, 160)}
    findings = review(write(tmp_path / "data", train | swapped))
    assert {suspect.entry.file.name for suspect in findings.suspects} == swapped.keys()


def test_a_missing_label_of_a_multi_label_image_is_suggested(review, tmp_path):
    sets = [["red"], ["blue"], ["blue", "red"], []] * 20
    files = {f"{n}.png": swatch(n, *names) for n, names in enumerate(sets)}
    sets[2] = ["red"]
    lines = [json.dumps({"path": f"{n}.png", "labels": names}) for n, names in enumerate(sets)]
    data = write(tmp_path / "data", files | {"labels.jsonl": "\n".join(lines).encode()})
    review(data)
    (row,) = rows_in(tmp_path / "review/suspects.csv")
    assert (row["path"], row["label"], row["suggested"]) == ("2.png", '["red"]', '["blue", "red"]')


def test_a_large_dataset_fits_on_a_sample_and_judges_every_image(review, tmp_path, monkeypatch):
    set_constants(monkeypatch, review_fitted_images=10)
    wrong = {f"red/wrong{n}.png": swatch(n, "blue") for n in range(100, 104)}
    findings = review(write(tmp_path / "data", swatches(60) | wrong))
    assert {suspect.entry.file.name for suspect in findings.suspects} == wrong.keys()


def test_a_second_review_computes_only_new_features(review, tmp_path, run_log):
    data = write(tmp_path / "data", swatches(5))
    review(data)
    review(write(data, {"red/new.png": swatch(99, "red")}))
    assert "The cache has the features of 15 of 16 images." in run_log


def test_a_review_on_a_gpu_stores_its_features_as_float32(gpus, review, tmp_path, monkeypatch):
    """A probe on a GPU computes in bfloat16, so it must not find them."""
    plans = []
    for_training = EmbeddingStore.for_training

    def recording(plan, *arguments):
        plans.append(plan)
        return for_training(plan, *arguments)

    monkeypatch.setattr(EmbeddingStore, "for_training", recording)
    monkeypatch.setattr(torch.random, "fork_rng", nullcontext)  # It needs a real GPU.
    monkeypatch.setattr(
        "pixkiln.tasks.review.findings.reserved_gpus", lambda: nullcontext(["cuda:0"])
    )
    digests = [entry.digest for entry in review(write(tmp_path / "data", swatches(5))).scan.entries]
    (plan,) = plans
    assert plan.gpu
    assert for_training(plan, "fp32").get(digests, tmp_path / "rows.npy").all()
    assert not for_training(plan).get(digests, tmp_path / "rows.npy").any()


@pytest.mark.parametrize("classes", [["red"], ["red", "blue"]])
def test_a_dataset_that_is_too_small_to_judge_has_no_findings(review, tmp_path, classes):
    files = {f"{name}/0.png": encode(Image.new("RGB", (16, 16), name)) for name in classes}
    findings = review(write(tmp_path / "data", files))
    assert (findings.suspects, findings.duplicates, findings.outliers) == ([], [], [])


def test_a_trained_model_cannot_judge_its_own_labels(review, tmp_path):
    with pytest.raises(InputError, match="takes only a state dict"):
        review(tmp_path, weights="tiles@champion")

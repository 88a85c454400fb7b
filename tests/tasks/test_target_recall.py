"""A target recall: its threshold, the labels that follow wherever the model runs, and the gate."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from pixkiln.model_zoo import Classifier
from pixkiln.model_zoo.card import Calibration, ModelCard, Preprocessing, read_card
from pixkiln.model_zoo.errors import InputError
from pixkiln.model_zoo.job import TrainingPlan
from pixkiln.model_zoo.model.labels import SINGLE_LABEL
from pixkiln.model_zoo.recipes import RECIPES
from pixkiln.tasks import TrainParameters
from pixkiln.tasks.config.documents import validate_model
from pixkiln.tasks.config.settings import Limits
from pixkiln.tasks.data.prepared import build_dataset
from pixkiln.tasks.evaluation import gate, recall_gate
from pixkiln.tasks.evaluation.calibration import calibrate
from pixkiln.tasks.evaluation.evaluation import TEST_SPLIT, evaluate_model
from pixkiln.tasks.evaluation.heat_maps import Explainer
from pixkiln.tasks.evaluation.held_out import HeldOut
from pixkiln.tasks.evaluation.recall import fit_recall_targets, fit_recall_threshold
from pixkiln.tasks.planning.recall import check_target_classes, with_enough_held_out
from pixkiln.tasks.registry.references import resolve_model
from pixkiln.tasks.reports.evaluation import evaluation_page
from tests.support.calibrated import finished_job, swatch_dataset, tinted, tinted_files
from tests.support.constants import set_constants
from tests.support.data import look
from tests.support.images import write

CARD = ModelCard(
    network="any", classes=("chip", "crack", "good"), preprocessing=Preprocessing(size=8)
)
PLAIN = Calibration(temperature=1, target_accuracy=0.95, accept_threshold=None, held_out_count=0)


def parameters(target_recall):
    return validate_model(TrainParameters, {"target_recall": target_recall})


def test_each_way_to_write_a_target_gives_the_same_settings():
    ways = (["a=b = 0.90", "crack=.98"], {"crack": 0.98, "a=b": 0.9}, ["crack=0.98", "a=b=0.9"] * 2)
    for written in ways:
        assert parameters(written).deciding_values() == {"target_recall": ["a=b=0.9", "crack=0.98"]}
    assert parameters("crack=0.98").model_spec().recall_by_class == {"crack": 0.98}
    assert parameters([]).deciding_values() == {}


@pytest.mark.parametrize(
    "written", ["crack", "0.98", "=0.98", "crack=98", "crack=1", "crack=nan", ["a=0.9", "a=0.8"]]
)
def test_a_target_that_cannot_be_meant_is_refused(written):
    with pytest.raises(InputError, match=r"CLASS=0\.98|two targets"):
        parameters(written)


@pytest.mark.parametrize(("cases", "target"), [(140, 0.98), (260, 0.98), (60, 0.9), (2000, 0.98)])
def test_the_true_recall_reaches_the_target_and_is_not_far_above_it(cases, target):
    """The scores are uniform, so a threshold is also the true share of missed cases."""
    generator = torch.Generator().manual_seed(0)
    missed = np.array(
        [
            fit_recall_threshold(
                torch.rand(cases, generator=generator), torch.arange(cases), target
            )
            for _ in range(200)
        ]
    ) / (1 - target)
    assert (missed <= 1).mean() > 0.97
    assert missed.mean() > (0.5 if cases > 1000 else 0.1)


def test_copies_of_a_case_are_no_further_evidence():
    scores = torch.linspace(0.01, 1, 100)
    alone = fit_recall_threshold(scores, torch.arange(100), 0.9)
    assert fit_recall_threshold(scores.repeat(9), torch.arange(100).repeat(9), 0.9) == alone
    assert fit_recall_threshold(scores.repeat(9), torch.arange(900), 0.9) > alone


def noisy(seed, count, lead=2.5):
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, 3, count)
    logits = lead * (lead * np.eye(3)[labels] + rng.normal(size=(count, 3)))
    return HeldOut(
        logits=logits.astype(np.float32),
        labels=labels,
        groups=np.arange(count),
        is_given_validation=np.zeros(count, bool),
        training=None,
    )


def recalls_on_new_images(calibration, images):
    thresholds = torch.tensor(replace(CARD, calibration=calibration).class_thresholds)
    probabilities = torch.from_numpy(images.logits).softmax(1)
    labels = SINGLE_LABEL.decide(probabilities, thresholds).label.numpy()
    return [(labels[images.labels == index] == index).mean() for index in range(3)]


def test_two_classes_reach_their_targets_although_an_image_has_one_label():
    calibration = fit_recall_targets(noisy(0, 9000), CARD, PLAIN, {"crack": 0.97, "chip": 0.9})
    chip, crack, _ = recalls_on_new_images(calibration, noisy(1, 30_000))
    assert 0.9 < chip < 0.95 and 0.97 < crack < 0.99
    assert all(target.is_supported for target in calibration.recall_targets)


def test_targets_that_exclude_each_other_are_not_claimed():
    calibration = fit_recall_targets(noisy(0, 3000, 1), CARD, PLAIN, {"crack": 0.97, "chip": 0.97})
    assert not any(target.is_supported for target in calibration.recall_targets)
    assert min(recalls_on_new_images(calibration, noisy(1, 3000, 1))[:2]) > 0.6


def test_validation_images_from_a_harder_source_set_the_threshold():
    held_out = noisy(0, 9000)
    held_out.logits[:600] -= 6 * np.eye(3, dtype=np.float32)[held_out.labels[:600]]
    held_out.is_given_validation[:600] = True
    calibration = fit_recall_targets(held_out, CARD, PLAIN, {"crack": 0.9})
    assert recalls_on_new_images(calibration, held_out.take(np.arange(600)))[1] > 0.9


@pytest.mark.parametrize("multi_label", [False, True])
def test_the_threshold_is_part_of_the_model(tmp_path, home, multi_label):
    data = build_dataset(look(write(tmp_path / "data", tinted_files()), multi_label=multi_label))
    model = finished_job(tmp_path / "job", data) / "model"
    faint = tinted(9000, 90)

    def state(**target_recall):
        calibrate(model.parent, data, 0.8, target_recall)
        (prediction,) = Classifier.load(model).predict(faint, top_k=3)
        version = json.loads((model / "model.json").read_text())["format_version"]
        return prediction, version, resolve_model(str(model)).key

    before = state()
    prediction, version, key = state(red=0.9)
    assert "red" not in before[0].labels and "red" in prediction.labels
    assert (before[1], version) == (2, 3) and key != before[2]
    assert dict(prediction.top_k) == pytest.approx(dict(before[0].top_k))
    if not multi_label:
        assert prediction.top_k[0] == ("red", prediction.confidence) and prediction.label == "red"
        assert prediction.confidence < prediction.top_k[1][1] and prediction.decision != "accept"
        pixels = np.full((16, 16, 3), (90, 128, 20), np.uint8)
        assert Explainer(model).explain(pixels).label == "red"

    scores = evaluate_model(model, data, TEST_SPLIT, Limits())
    found = scores.target_recall["red"]
    assert found["recall"] == scores.per_class["red"]["recall"] > 0.9 and found["false_alarms"] > 0
    images = list(scores.run.predictions.values())
    page = "\n".join(evaluation_page("model", scores, read_card(model), 0, images))
    assert f"| {found['missed']} of {found['cases']} | {found['false_alarms']} of" in page
    assert "![Missed cases against false alarms]" in page

    with pytest.raises(InputError, match="needs 268 held-out images"):
        state(red=0.99)
    assert state() == before


def test_a_rare_class_counts_with_all_of_its_validation_images(tmp_path, home, monkeypatch):
    set_constants(monkeypatch, calibration_images=30)
    data = build_dataset(look(write(tmp_path / "data", tinted_files())))
    calibration = calibrate(finished_job(tmp_path / "job", data), data, 0.8, {"red": 0.9})
    assert (calibration.held_out_count, calibration.recall_targets[0].held_out_cases) == (30, 40)


def test_too_few_images_and_a_misspelt_class_are_found_before_training(tmp_path, home):
    data = swatch_dataset(tmp_path / "swatches", each=60)

    def planned(name, target, *, may_freeze=False, **changes):
        recipe = replace(RECIPES[name], **changes)
        plan = TrainingPlan(recipe=recipe, card=CARD, start=None, gpu=False)
        return with_enough_held_out(plan, data, {"red": target}, may_freeze=may_freeze).recipe

    assert planned("probe", 0.9).head_only
    assert planned("probe", 0.9, head_only=False, may_freeze=True).head_only
    assert not planned("probe", 0.2, head_only=False, may_freeze=True).head_only
    with pytest.raises(InputError, match=r"needs 133 held-out .* at most 0\.9"):
        planned("probe", 0.98)
    with pytest.raises(InputError, match=r"needs 25 held-out .* set recipe to probe"):
        planned("sprint", 0.9)
    with pytest.raises(InputError, match="also trains on the validation images"):
        planned("speedrun", 0.5)
    with pytest.raises(InputError, match='Did you mean "green"'):
        check_target_classes({"Gren": 0.9}, data)


def verdict(champion, candidate, old=0.95, new=0.95, plain=(0, 0), same_weights=False):
    """A model is its missed cases of 200, and its false alarms of 300."""

    def answers(missed, false_alarms):
        return "g" * missed + "c" * (200 - missed + false_alarms) + "g" * (300 - false_alarms)

    def outcomes(*models):
        return [gate.Outcome(*row) for row in zip(answers(0, 0), *models, strict=True)]

    usual = gate.compare(outcomes(*(answers(0, wrong) for wrong in plain)), "accuracy", 1)
    contest = recall_gate.Contest(
        outcomes(answers(*champion), answers(*candidate)),
        {"c": old} if old else {},
        {"c": new},
        1,
        SINGLE_LABEL,
    )
    return contest.judge(
        gate.judge(usual),
        min_gain=0,
        objection=contest.check_misses(),
        has_same_weights=same_weights,
    )


@pytest.mark.parametrize(
    ("case", "promoted", "reason"),
    [
        (((4, 90), (8, 50)), True, "false alarms 16.7% against 30.0%"),
        (((4, 90), (11, 10)), False, "misses more"),
        (((4, 90), (0, 120)), False, "More false alarms"),
        (((4, 90), (4, 89)), False, "fall too little"),
        (((4, 90), (4, 90), 0.95, 0.95, (30, 10)), True, "wins on accuracy"),
        (((4, 90), (4, 50), 0.95, 0.95, (10, 80)), False, "Far worse"),
        (((40, 5), (4, 90), None), True, "another or no target"),
        (((40, 5), (0, 290), None, 0.95, (10, 30)), False, "candidate is worse"),
        (((40, 20), (4, 90)), True, "does not reach its target"),
        (((40, 90), (40, 20)), False, "refute"),
        (((1, 90), (9, 40), 0.99, 0.95, (0, 0), True), True, "champion's weights"),
    ],
)
def test_the_gate_trades_no_missed_case_for_false_alarms(case, promoted, reason):
    found = verdict(*case)
    assert found.promoted == promoted and reason in found.reason
    assert gate.Verdict.from_json(found.to_json()) == found

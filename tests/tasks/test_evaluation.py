"""Evaluation, which shares its scorer with batch prediction and hands its predictions on."""

import shutil
from dataclasses import asdict, fields, replace

import pytest

from pixkiln.model_zoo._card import read_card
from pixkiln.model_zoo._networks.build import build_network
from pixkiln.model_zoo._weights import write_model
from pixkiln.tasks._config.settings import Limits
from pixkiln.tasks._datasets import manifest
from pixkiln.tasks._datasets.prepared import build_dataset, split_digests
from pixkiln.tasks._inference.evaluation import (
    TEST_SPLIT,
    Scores,
    evaluate_model,
    predictions_behind,
)
from pixkiln.tasks._inference.scorer import Scorer
from pixkiln.tasks._models.references import resolve_model
from tests.support.data import look
from tests.support.images import colours, write
from tests.support.models import make_model
from tests.support.predictions import predict, rows_in

pytestmark = pytest.mark.usefixtures("home")

CLASSES = ("blue", "green", "red")


@pytest.fixture
def model(tmp_path):
    """A small std magnifies the inputs, so that even untrained weights tell colours apart."""
    return make_model(tmp_path / "model", CLASSES, std=(0.002, 0.002, 0.002))


@pytest.fixture
def data(tmp_path, home):
    return build_dataset(look(write(tmp_path / "small", colours(CLASSES, each=20))))


@pytest.fixture
def scored_cards(monkeypatch):
    """The card of the model, for each time that the scorer is run."""
    cards = []
    score = Scorer.score

    def record_and_score(scorer, *args, **kwargs):
        cards.append(scorer.card)
        return score(scorer, *args, **kwargs)

    monkeypatch.setattr(Scorer, "score", record_and_score)
    return cards


def test_evaluation_and_batch_prediction_agree(model, tmp_path, scored_cards):
    images = write(tmp_path / "images", colours(CLASSES, each=100))  # More than one batch.
    scan = look(images)
    evaluation = evaluate_model(model, build_dataset(scan), manifest.SPLITS, Limits())
    predict(resolve_model(str(model)), images, tmp_path / "rows.jsonl")
    assert scored_cards == [read_card(model)] * 2

    rows = rows_in(tmp_path / "rows.jsonl")
    assert len(rows) == evaluation.count == 300
    assert len({row["label"] for row in rows}) > 1
    digests = {entry.file.location: entry.digest for entry in scan.entries}
    for row in rows:
        evaluated = evaluation.predictions[digests[row["path"]]]
        assert row["label"] == evaluated.predicted
        assert row["confidence"] == pytest.approx(evaluated.confidence, abs=1e-5)


def test_the_predictions_that_came_with_the_scores_are_reused(model, data, tmp_path, scored_cards):
    evaluation = evaluate_model(model, data, TEST_SPLIT, Limits())
    registered_copy = shutil.copytree(model, tmp_path / "copy")
    for folder in (model, registered_copy):
        assert predictions_behind(evaluation, folder, data, Limits()) is evaluation.predictions
    assert len(scored_cards) == 1


def test_predictions_on_other_splits_are_not_reused(model, data, scored_cards):
    evaluation = evaluate_model(model, data, manifest.SPLITS, Limits())
    predictions = predictions_behind(evaluation, model, data, Limits())
    assert len(scored_cards) == 2
    assert list(predictions) == split_digests(data, "test")
    assert 0 < len(predictions) < evaluation.count


def test_predictions_of_another_model_are_not_reused(model, data, tmp_path, scored_cards):
    card = read_card(model)
    retrained = tmp_path / "retrained"  # Only its weights differ.
    write_model(retrained, card, build_network(card).state_dict(), b"")

    evaluation = evaluate_model(model, data, TEST_SPLIT, Limits())
    predictions = predictions_behind(evaluation, retrained, data, Limits())
    assert scored_cards == [card, read_card(retrained)]
    assert predictions.keys() == evaluation.predictions.keys()
    assert predictions != evaluation.predictions


def test_scores_that_came_without_predictions_are_scored_again(model, data, scored_cards):
    evaluation = evaluate_model(model, data, TEST_SPLIT, Limits())
    for scores in (Scores(**vars(evaluation)), replace(evaluation)):
        assert predictions_behind(scores, model, data, Limits()) == evaluation.predictions
    assert len(scored_cards) == 3


def test_vars_and_asdict_of_an_evaluation_hold_only_the_scores(model, data):
    """They are written to `scores.json`, logged to MLflow and printed by `--json`."""
    evaluation = evaluate_model(model, data, TEST_SPLIT, Limits())
    names = [field.name for field in fields(Scores)]
    assert evaluation.predictions
    assert list(vars(evaluation)) == names
    assert list(asdict(evaluation)) == names

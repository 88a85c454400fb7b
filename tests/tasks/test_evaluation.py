"""Evaluation, which shares its scorer with batch prediction and hands its predictions on."""

import shutil
from dataclasses import fields

import pytest

from pixkiln.model_zoo.card import read_card
from pixkiln.model_zoo.errors import InputError
from pixkiln.model_zoo.model.weights import write_model
from pixkiln.model_zoo.networks.build import build_network
from pixkiln.tasks.config.settings import Limits
from pixkiln.tasks.data import manifest
from pixkiln.tasks.data.prepared import build_dataset, split_digests
from pixkiln.tasks.evaluation.evaluation import TEST_SPLIT, evaluate_model, predictions_behind
from pixkiln.tasks.evaluation.scorer import Scorer
from pixkiln.tasks.evaluation.scores import Scores
from pixkiln.tasks.registry.references import resolve_model
from pixkiln.tasks.steps import evaluation as steps
from pixkiln.tasks.storage.outputs import check_evaluate_output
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


@pytest.mark.full
def test_evaluation_and_batch_prediction_agree(model, tmp_path, scored_cards):
    images = write(tmp_path / "images", colours(CLASSES, each=100))  # More than one batch.
    scan = look(images)
    evaluation = evaluate_model(model, build_dataset(scan), manifest.SPLITS, Limits())
    predict(resolve_model(str(model)), images, tmp_path / "rows.jsonl", onnx=True, helpers=True)
    assert scored_cards == [read_card(model)] * 2

    rows = rows_in(tmp_path / "rows.jsonl")
    assert len(rows) == evaluation.count == 300
    assert len({row["label"] for row in rows}) > 1
    digests = {entry.file.location: entry.digest for entry in scan.entries}
    for row in rows:
        evaluated = evaluation.run.predictions[digests[row["path"]]]
        assert row["label"] == evaluated.predicted
        assert row["confidence"] == pytest.approx(evaluated.confidence, abs=1e-5)


def test_the_output_has_the_report_and_a_row_for_each_scored_image(
    model, data, tmp_path, monkeypatch
):
    monkeypatch.setattr(steps, "publish_page", lambda *_: None)
    scores = steps.score_model.fn(model, data, whole=True)
    steps.report_scores.fn(resolve_model(str(model)), data, scores, output=str(tmp_path / "out"))
    rows = rows_in(tmp_path / "out/predictions.csv")
    assert len(rows) == scores.count == 60
    assert all(row["path"].startswith(row["label"] + "/") for row in rows)
    assert sum(int(row["correct"]) for row in rows) == round(60 * scores.accuracy)
    assert "<h2>Calibration</h2>" in (tmp_path / "out/report.html").read_text()

    check_evaluate_output(tmp_path / "out")
    (tmp_path / "out/predictions.csv").write_text("my notes")
    with pytest.raises(InputError, match="was changed after pixkiln wrote it"):
        check_evaluate_output(tmp_path / "out")


def test_the_predictions_that_came_with_the_scores_are_reused(model, data, tmp_path, scored_cards):
    evaluation = evaluate_model(model, data, TEST_SPLIT, Limits())
    registered_copy = shutil.copytree(model, tmp_path / "copy")
    for folder in (model, registered_copy):
        assert predictions_behind(evaluation, folder, data, Limits()) is evaluation.run.predictions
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
    assert predictions.keys() == evaluation.run.predictions.keys()
    assert predictions != evaluation.run.predictions


def test_scores_that_came_without_predictions_are_scored_again(model, data, scored_cards):
    evaluation = evaluate_model(model, data, TEST_SPLIT, Limits())
    scores = Scores(**evaluation.as_dict())
    assert predictions_behind(scores, model, data, Limits()) == evaluation.run.predictions
    assert len(scored_cards) == 2


def test_the_dict_of_an_evaluation_holds_only_the_scores(model, data):
    """They are written to `scores.json`, logged to MLflow and printed by `--json`."""
    evaluation = evaluate_model(model, data, TEST_SPLIT, Limits())
    names = [field.name for field in fields(Scores)]
    assert evaluation.run.predictions
    assert list(evaluation.as_dict()) == names


def scores_page(model, data, monkeypatch):
    """The text that the evaluate flow publishes."""
    blocks = []
    monkeypatch.setattr(steps, "publish_page", lambda _, *page: blocks.extend(page))
    scores = evaluate_model(model, data, manifest.SPLITS, Limits())
    steps.report_scores.fn(resolve_model(str(model)), data, scores)
    return scores, "\n".join(blocks)


def test_the_page_says_that_training_images_were_left_out(model, data, tmp_path, monkeypatch):
    trained = make_model(tmp_path / "trained", CLASSES, seen=split_digests(data, "train"))
    _, page = scores_page(trained, data, monkeypatch)
    assert f"The model was trained on {data.counts['train']} of the 60 images" in page

    _, page = scores_page(model, data, monkeypatch)
    assert "**" not in page  # There is nothing to warn of.


def test_the_page_says_what_unknown_classes_do_to_the_score(data, tmp_path, monkeypatch):
    model = make_model(tmp_path / "two", ("blue", "red"))
    scores, page = scores_page(model, data, monkeypatch)
    recall = (scores.per_class["blue"]["recall"] + scores.per_class["red"]["recall"]) / 2
    assert "does not know green. Their 20 image(s) all count as wrong." in page
    assert f"On the other 40, accuracy is {recall:.1%}." in page

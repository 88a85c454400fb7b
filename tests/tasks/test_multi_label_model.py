"""A multi-label model: its thresholds, scores, gate, report and prediction rows."""

import json

import numpy as np
import pytest
from sklearn import metrics

from pixkiln.model_zoo import Classifier
from pixkiln.model_zoo.errors import InputError
from pixkiln.model_zoo.model.labels import MULTI_LABEL
from pixkiln.tasks.config.settings import Limits
from pixkiln.tasks.evaluation import gate
from pixkiln.tasks.evaluation.calibration import calibrate
from pixkiln.tasks.evaluation.evaluation import TEST_SPLIT, evaluate_model
from pixkiln.tasks.evaluation.scores import MultiLabelDetails, ScoredImage, compute_scores
from pixkiln.tasks.registry.references import resolve_model
from pixkiln.tasks.reports.mistakes import Mistake
from pixkiln.tasks.reports.training import class_sections
from tests.support.calibrated import CLASSES, finished_job, swatch, swatch_dataset
from tests.support.images import write
from tests.support.models import make_model
from tests.support.predictions import predict, rows_in

pytestmark = pytest.mark.usefixtures("home")

LABEL_SETS = (("blue",), ("green", "red"), ("blue", "red"), ("green",))


@pytest.fixture
def data(tmp_path, home):
    return swatch_dataset(tmp_path / "swatches", LABEL_SETS, each=100)


def random_outputs(seed):
    """Labels, probabilities and the scored images that follow from them."""
    labels = np.random.default_rng(0).random((200, 3)) < 0.3
    probabilities = 0.35 * labels + 0.65 * np.random.default_rng(seed).random((200, 3))
    names = np.array(CLASSES)
    images = []
    for truth, row in zip(labels, probabilities, strict=True):
        details = MultiLabelDetails(CLASSES[row.argmax()], 0.5, row)
        texts = MULTI_LABEL.as_text(names[truth]), MULTI_LABEL.as_text(names[row > 0.5])
        images.append(ScoredImage(*texts, True, row.max(), "review", details))
    return labels, probabilities, images


def test_scores_and_the_gate_agree_with_scikit_learn():
    labels, probabilities, images = random_outputs(1)
    predicted = probabilities > 0.5
    scores = compute_scores(images, CLASSES, 200)
    assert scores.accuracy == pytest.approx(metrics.accuracy_score(labels, predicted))
    assert scores.macro_f1 == pytest.approx(metrics.f1_score(labels, predicted, average="macro"))
    precisions, recalls, _, _ = metrics.precision_recall_fscore_support(labels, predicted)
    average_precisions = metrics.average_precision_score(labels, probabilities, average=None)
    expected = {"precision": precisions, "recall": recalls, "average_precision": average_precisions}
    for metric, values in expected.items():
        assert [scores.per_class[name][metric] for name in CLASSES] == pytest.approx(values)

    _, _, others = random_outputs(2)
    pairs = zip(images, others, strict=True)
    outcomes = [gate.Outcome(old.label, old.predicted, new.predicted) for old, new in pairs]
    comparison = gate.compare(outcomes, "macro_f1", 1, MULTI_LABEL)
    assert comparison.champion == pytest.approx(scores.macro_f1)
    assert comparison.candidate == pytest.approx(compute_scores(others, CLASSES, 200).macro_f1)
    assert comparison.gain_low < comparison.candidate - comparison.champion < comparison.gain_high


def test_the_report_has_average_precision_and_names_each_label_of_a_mistake():
    _, _, images = random_outputs(1)
    wrong = ScoredImage('["blue", "red"]', "[]", True, 0.4, "review", images[0].multi_label)
    mistake = Mistake(wrong, "leaf.png", np.zeros((8, 8, 3), np.uint8))
    page = "\n".join(class_sections(compute_scores(images, CLASSES, 200), images, [mistake]))
    assert "| Average precision |" in page
    assert "| blue, red | (no label) |" in page
    assert "Confusion" not in page


def test_every_label_that_applies_is_predicted_in_python_and_in_rows(data, tmp_path):
    model = finished_job(tmp_path / "job", data) / "model"
    assert len(calibrate(model.parent, data, 0.9).class_thresholds) == 3
    scores = evaluate_model(model, data, TEST_SPLIT, Limits())
    assert scores.accuracy == scores.macro_f1 == scores.accepted_accuracy == 1
    (model / "scores.json").write_text(json.dumps(scores.as_dict()))

    files = {"both.png": swatch(9000, "green", "red"), "neither.png": swatch(9001)}
    both, neither = Classifier.load(model).predict(files.values())
    assert (sorted(both.labels), both.decision) == (["green", "red"], "accept")
    assert both.label == both.labels[0]
    assert both.confidence > 0.9
    assert (neither.labels, neither.decision) == ([], "unknown")

    resolved = resolve_model(str(model))
    predict(resolved, write(tmp_path / "new", files), tmp_path / "rows.jsonl")
    assert [row["labels"] for row in rows_in(tmp_path / "rows.jsonl")] == [both.labels, []]
    # Rows count one label for each image, and so must the test split that they are compared with.
    assert sum(row["most_confident"] for row in scores.per_class.values()) == scores.count
    assert predict(resolved, tmp_path / "swatches", tmp_path / "all.csv").drift == ()


def test_a_model_is_not_scored_on_data_of_the_other_kind(data, tmp_path):
    with pytest.raises(InputError, match=r"is single-label, but .* is multi-label"):
        evaluate_model(make_model(tmp_path / "model", CLASSES), data, TEST_SPLIT, Limits())

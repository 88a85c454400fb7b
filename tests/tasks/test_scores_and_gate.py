import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from pixkiln.tasks._inference.scores import ScoredImage, compute_scores
from pixkiln.tasks._models.gate import (
    Relabelling,
    check_label_drift,
    check_min_recall,
    compare,
    judge,
)


@pytest.mark.filterwarnings("ignore")
@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("abcd")), min_size=1))
def test_scores_match_scikit_learn(pairs):
    scores = compute_scores(
        [ScoredImage(*pair, True, 0.5) for pair in pairs], "abcz", len(pairs) + 2
    )
    labels, guesses = zip(*pairs, strict=True)
    assert scores.accuracy == pytest.approx(metrics.accuracy_score(labels, guesses))
    assert scores.macro_f1 == pytest.approx(metrics.f1_score(labels, guesses, average="macro"))
    assert scores.balanced_accuracy == pytest.approx(
        metrics.balanced_accuracy_score(labels, guesses)
    )
    precisions = metrics.precision_score(labels, guesses, average=None)
    assert [c["precision"] for c in scores.per_class.values()] == pytest.approx(precisions)
    assert (scores.count, scores.left_out) == (len(pairs), 2)


def outcomes(both=80, old=5, new=15):
    return [("a", "a", "a")] * both + [("a", "a", "b")] * old + [("a", "b", "a")] * new


@pytest.mark.parametrize(
    ("answers", "rules", "promoted", "reason"),
    [
        (outcomes(), {}, True, "Better than the champion: accuracy 95.00% against 85.00%"),
        (outcomes(89, 5, 6), {}, True, "within noise"),
        (outcomes(), {"min_gain": 0.1}, True, "Better"),
        (outcomes(), {"min_gain": 0.11}, False, "under min_gain"),
        (outcomes(90, 5, 5), {}, False, "A tie keeps the champion"),
        (outcomes(80, 15, 5), {}, False, "Worse"),
        (outcomes(), {"objection": "No."}, False, "No. It has accuracy"),
        (outcomes(), {"added": ["eel"]}, True, "wrong on the new classes: eel"),
    ],
)
def test_verdicts(answers, rules, promoted, reason):
    rules = {"min_gain": 0, "added": [], "objection": None} | rules
    verdict = judge(compare(answers, "accuracy", 3), **rules)
    assert verdict.promoted == promoted and reason in verdict.reason


def test_the_interval_is_paired():
    found = compare(outcomes(9000, 400, 600), "accuracy", 1)
    half = 1.96 * np.sqrt((0.1 - 0.02**2) / 10_000)
    assert [found.gain_low, found.gain_high] == pytest.approx([0.02 - half, 0.02 + half], abs=1e-3)


def test_the_metric_can_change_the_winner():
    answers = [("a", "a", "a")] * 88 + [("a", "a", "b")] * 7 + [("b", "a", "b")] * 5
    accuracy, f1 = (compare(answers, metric, 1) for metric in ("accuracy", "macro_f1"))
    assert accuracy.candidate < accuracy.champion and f1.candidate > f1.champion


def test_the_recall_floor():
    assert check_min_recall({"a": 0.5, "b": None}, 0) is check_min_recall({"a": 0.5}, 0.5) is None
    assert '"a" is 40.0%, "b" has no test image' in check_min_recall({"a": 0.4, "b": None}, 0.5)


@pytest.mark.parametrize(
    ("unusual", "same_classes", "doubt"),
    [
        (["abab"] * 2, True, None),  # A few corrected labels.
        (["cbcb"] * 3, True, '3 of the 3 earlier test images of "c" were relabelled'),
        (["aaab"] * 20, True, "falls from 100.0% to 83.3%"),
        (["aaab"] * 20, False, None),
        (["aaab"] * 4, True, None),
    ],
)
def test_doubts_about_labels(unusual, same_classes, doubt):
    """Each word is the label then, the label now, the champion's answer and the candidate's."""
    images = [Relabelling(*word) for word in ["aaaa", "bbbb"] * 50 + unusual]
    found = check_label_drift(images, 1, same_classes=same_classes)
    assert doubt in found if doubt else found is None

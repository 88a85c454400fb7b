import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from pixkiln.model_zoo.model.labels import MULTI_LABEL, SINGLE_LABEL
from pixkiln.tasks.evaluation.gate import (
    Answer,
    Outcome,
    Relabelling,
    Verdict,
    check_beats_guessing,
    check_label_drift,
    check_min_recall,
    compare,
    judge,
)
from pixkiln.tasks.evaluation.scores import ScoredImage, compute_scores


@pytest.mark.filterwarnings("ignore")
@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("abcd")), min_size=1))
def test_scores_match_scikit_learn(pairs):
    scores = compute_scores([ScoredImage(*pair, True, 0.5) for pair in pairs], "abcz")
    labels, guesses = zip(*pairs, strict=True)
    assert scores.accuracy == pytest.approx(metrics.accuracy_score(labels, guesses))
    assert scores.macro_f1 == pytest.approx(metrics.f1_score(labels, guesses, average="macro"))
    assert scores.balanced_accuracy == pytest.approx(
        metrics.balanced_accuracy_score(labels, guesses)
    )
    precisions = metrics.precision_score(labels, guesses, average=None)
    assert [c["precision"] for c in scores.per_class.values()] == pytest.approx(precisions)
    assert scores.count == len(pairs)


def outcomes(both=80, old=5, new=15, size=1):
    """The counts are of groups, which have `size` images each."""
    words = ["aaa"] * both + ["aab"] * old + ["aba"] * new
    return [Outcome(*word, group) for group, word in enumerate(words) for _ in range(size)]


@pytest.mark.parametrize(
    ("images", "rules", "promoted", "reason"),
    [
        (outcomes(), {}, True, "Better than the champion: accuracy 95.00% against 85.00%"),
        (outcomes(89, 5, 6), {}, False, "within noise"),
        (outcomes(68, 1, 3), {}, False, "within noise"),
        (outcomes(70, 0, 2), {}, False, "within noise"),
        (outcomes(69, 0, 3), {}, True, "Better"),
        (outcomes(0, 0, 1), {}, False, "within noise"),
        (outcomes(0, 0, 1, size=200), {}, False, "on 200 test images in 1 group(s)"),
        (outcomes(20, 0, 2, size=50), {}, False, "within noise"),
        (outcomes(), {"min_gain": 0.1}, True, "Better"),
        (outcomes(), {"min_gain": 0.11}, False, "under min_gain"),
        (outcomes(89, 5, 6), {"min_gain": 0.01}, False, "within noise"),
        (outcomes(90, 5, 5), {}, False, "A tie keeps the champion"),
        (outcomes(90, 5, 5), {"min_gain": -0.001}, True, "Good enough"),
        (outcomes(89, 6, 5), {"min_gain": -0.001}, False, "Worse"),
        (outcomes(89, 6, 5), {"min_gain": -0.01}, True, "Good enough"),
        (outcomes(89, 6, 5), {"mends_promise": True}, True, "the test images refute"),
        (outcomes(96, 4, 0), {"mends_promise": True}, False, "Worse"),
        (outcomes(1, 1, 0, size=50), {"mends_promise": True}, False, "Worse"),
        (outcomes(80, 15, 5), {}, False, "Worse"),
        (outcomes(), {"objection": "No.", "min_gain": -1}, False, "No. It has accuracy"),
        (outcomes(), {"added": ["eel"]}, True, "wrong on the new classes: eel"),
    ],
)
def test_verdicts(images, rules, promoted, reason):
    verdict = judge(compare(images, "accuracy", 3), **rules)
    assert verdict.promoted == promoted and reason in verdict.reason
    assert Verdict.from_json(verdict.to_json()) == verdict


def test_a_verdict_of_release_0_2_opens():
    stored = (
        '{"promoted": true, "reason": "Better.", "comparison": {"champion_version": 1, "metric": '
        '"accuracy", "count": 72, "champion": 0.8, "candidate": 0.9, "gain_low": -0.1, '
        '"gain_high": 0.2}}'
    )
    comparison = Verdict.from_json(stored).comparison
    assert (comparison.count, comparison.gain_high, comparison.standard_error) == (72, 0.2, None)


SINGLE_LABELS = ("a", "b", "c")
LABEL_SETS = ('["a"]', '["b"]', '["a", "c"]')
KINDS = {SINGLE_LABELS: SINGLE_LABEL, LABEL_SETS: MULTI_LABEL}


def promotion_rate(gain, metric, labels, *, groups=500, size=1, runs=300):
    """The models differ on 5% of the groups. All images of a group get the same answers."""
    rng = np.random.default_rng(0)
    mistakes = np.array([(0, 0), (1, 1), (1, 0), (0, 1)])
    shares = (0.85, 0.1, 0.025 + gain / 2, 0.025 - gain / 2)
    promoted = 0
    for _ in range(runs):
        truth = rng.integers(3, size=(groups, 1))
        guesses = (truth + mistakes[rng.choice(4, groups, p=shares)]) % 3
        rows = np.array(labels)[np.hstack([truth, guesses])].tolist()
        images = [Outcome(*row, group) for group, row in enumerate(rows)] * size
        promoted += judge(compare(images, metric, 1, KINDS[labels])).promoted
    return promoted / runs


@pytest.mark.parametrize(
    ("metric", "labels", "size"),
    [
        ("accuracy", SINGLE_LABELS, 1),
        pytest.param("accuracy", SINGLE_LABELS, 3, marks=pytest.mark.full),
        pytest.param("macro_f1", SINGLE_LABELS, 1, marks=pytest.mark.full),
        pytest.param("balanced_accuracy", SINGLE_LABELS, 1, marks=pytest.mark.full),
        pytest.param("macro_f1", LABEL_SETS, 1, marks=pytest.mark.full),
    ],
)
def test_noise_is_seldom_promoted_and_a_true_gain_mostly(metric, labels, size):
    worse, equal, better = (promotion_rate(g, metric, labels, size=size) for g in (-0.01, 0, 0.02))
    assert worse <= 0.05 and equal <= 0.2 and better >= 0.75


@pytest.mark.parametrize(("groups", "size"), [(72, 1), (50, 10), (10, 50)])
def test_noise_is_seldom_promoted_on_few_images_or_groups(groups, size):
    assert promotion_rate(0, "accuracy", SINGLE_LABELS, groups=groups, size=size) <= 0.2


def answers(**counts):
    """Each keyword is a label and the model's answer."""
    return [Answer(*word) for word, count in counts.items() for _ in range(count)]


@pytest.mark.parametrize(
    ("images", "metric", "objection"),
    [
        (answers(ab=5, ba=5), "accuracy", 'is 0.00%, and always answering "a" gives 50.00%'),
        (answers(aa=95, ba=5), "accuracy", "does not beat"),
        (answers(aa=26, ab=24, bb=26, ba=24), "accuracy", "does not clearly beat"),
        (answers(aa=25, ab=25, bb=25, ba=25), "macro_f1", "does not clearly beat"),
        (answers(aa=88, ab=7, bb=5), "accuracy", "set metric to balanced_accuracy"),
        (answers(aa=88, ab=7, bb=5), "balanced_accuracy", None),
        (answers(aa=92, ab=3, bb=5), "accuracy", None),
        (answers(aa=35, ab=15, bb=35, ba=15), "accuracy", None),
        (answers(aa=1, bb=1), "accuracy", None),
        (answers(aa=9), "accuracy", "Every test image has that label"),
    ],
)
def test_a_model_must_beat_guessing(images, metric, objection):
    found = check_beats_guessing(images, metric)
    assert objection in found if objection else found is None


@pytest.mark.parametrize("metric", ["accuracy", "macro_f1", "balanced_accuracy"])
@pytest.mark.parametrize("labels", [SINGLE_LABELS, LABEL_SETS])
def test_a_model_that_answers_at_random_seldom_beats_guessing(metric, labels):
    rng = np.random.default_rng(0)
    rules = {"metric": metric, "kind": KINDS[labels]}
    passed = 0
    for _ in range(100):
        images = [Answer(*pair) for pair in rng.choice(labels, (60, 2)).tolist()]
        passed += check_beats_guessing(images, **rules) is None
    assert passed <= 20
    assert check_beats_guessing([Answer(label, label) for label in labels * 5], **rules) is None


@pytest.mark.parametrize("metric", ["accuracy", "macro_f1", "balanced_accuracy"])
@pytest.mark.parametrize("constant", ["[]", '["a"]', '["a", "b", "c"]'])
def test_a_constant_set_of_labels_is_a_guess(metric, constant):
    images = [Answer(label, constant) for label in (*LABEL_SETS, "[]") * 20]
    assert "beat guessing" in check_beats_guessing(images, metric, MULTI_LABEL)


def test_the_interval_is_paired():
    found = compare(outcomes(9000, 400, 600), "accuracy", 1)
    half = 1.96 * np.sqrt((0.1 - 0.02**2) / 10_000)
    assert [found.gain_low, found.gain_high] == pytest.approx([0.02 - half, 0.02 + half], abs=1e-3)


def test_more_images_of_the_same_groups_do_not_narrow_the_interval():
    single, grouped = (compare(outcomes(size=size), "accuracy", 1) for size in (1, 10))
    assert (grouped.count, grouped.groups) == (1000, 100)
    assert grouped.gain_low == pytest.approx(single.gain_low)


def test_the_metric_can_change_the_winner():
    images = [Outcome(*word) for word in ["aaa"] * 88 + ["aab"] * 7 + ["bab"] * 5]
    accuracy, f1 = (compare(images, metric, 1) for metric in ("accuracy", "macro_f1"))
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


def test_a_detectors_labels_are_doubted_if_they_change_and_not_for_its_accuracy():
    def doubt(unusual):
        images = [Relabelling(*word) for word in ["aaaa", "bbbb"] * 50 + unusual]
        return check_label_drift(images, 1, same_classes=True, is_detector=True)

    assert doubt(["aaab"] * 20) is None
    assert "were relabelled" in doubt(["abab"] * 60)


def test_a_candidate_that_agrees_with_stored_corrections_is_not_held_to_the_old_labels():
    images = [Relabelling(*word) for word in ["aaaa", "bbbb"] * 50]
    changed = [Relabelling(*"abab")] * 20
    assert "falls" in check_label_drift(images + changed, 1, same_classes=True)
    corrected = [image._replace(is_corrected=True) for image in changed]
    assert check_label_drift(images + corrected, 1, same_classes=True) is None

"""The rules that choose a temperature and thresholds, on simulated outputs whose truth is known."""

import pytest
import torch
from torch.nn import functional

from pixkiln.model_zoo.model.labels import MULTI_LABEL, SINGLE_LABEL
from pixkiln.model_zoo.model.reference import cosine_similarities, mean_of_nearest
from pixkiln.tasks.evaluation import thresholds
from pixkiln.tasks.evaluation.accept_bound import min_images_to_accept


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("temperature", [0.4, 1, 3])
def test_the_temperature_that_distorted_the_logits_is_found(temperature):
    logits = 2 * torch.randn(5000, 6)
    one_label = torch.multinomial(logits.softmax(1), 1)[:, 0]
    many_labels = torch.bernoulli(logits.sigmoid())
    for labels, kind in ((one_label, SINGLE_LABEL), (many_labels, MULTI_LABEL)):
        found = thresholds.fit_temperature(logits * temperature, labels, kind)
        assert found == pytest.approx(temperature, rel=0.05)


def test_a_few_correct_images_do_not_make_a_model_certain():
    logits = torch.tensor([[1.0, 0.0]] * 8)
    temperature = thresholds.fit_temperature(
        logits, torch.zeros(8, dtype=torch.int64), SINGLE_LABEL
    )
    assert (logits[0] / temperature).softmax(0)[0] == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize("count", [200, 1000])
def test_accepted_predictions_seldom_miss_the_target(count):
    """Confidence is uniform from 0.8 to 1, so the accuracy above a threshold t is (1 + t) / 2."""
    accuracies = []
    for _ in range(200):
        confidence = 0.8 + 0.2 * torch.rand(count)
        is_correct = torch.rand(count) < confidence
        threshold = thresholds.fit_accept_threshold(confidence, is_correct, 0.95)
        if threshold is not None:
            accuracies.append((1 + threshold) / 2)
    assert len(accuracies) > 50
    assert sum(accuracy < 0.95 for accuracy in accuracies) <= 0.15 * 200
    assert sum(accuracy < 0.93 for accuracy in accuracies) <= 0.05 * 200


@pytest.mark.parametrize("num_groups", [20, 300])
def test_groups_that_are_right_or_wrong_together_count_once(num_groups):
    """The true accuracy is 93%. Counted as images, 20 groups of 30 would often promise 95%."""
    generator = torch.Generator().manual_seed(0)
    groups = torch.arange(num_groups).repeat_interleave(30)
    certainty = torch.ones(len(groups))
    promises = 0
    for _ in range(100):
        is_correct = (torch.rand(num_groups, generator=generator) < 0.93)[groups]
        promises += thresholds.fit_accept_threshold(certainty, is_correct, 0.95, groups) is not None
    assert promises <= 2
    all_right = thresholds.fit_accept_threshold(certainty, groups >= 0, 0.95, groups)
    assert (all_right is not None) == (num_groups >= 52)


def test_nothing_is_accepted_when_the_images_are_too_few_for_the_target():
    confidence = torch.linspace(0.9, 1, 25)
    all_correct = torch.ones(25, dtype=torch.bool)
    assert thresholds.fit_accept_threshold(confidence, all_correct, 0.95) is None
    assert thresholds.fit_accept_threshold(confidence, all_correct, 0.8) == pytest.approx(0.9)


@pytest.mark.parametrize("target", [0.8, 0.95, 0.99])
def test_the_log_names_the_fewest_images_that_can_support_a_target(target):
    def accepts(count):
        all_correct = torch.ones(count, dtype=torch.bool)
        return thresholds.fit_accept_threshold(torch.rand(count), all_correct, target) is not None

    fewest = min_images_to_accept(target)
    assert accepts(fewest)
    assert not accepts(fewest - 1)


def test_a_threshold_never_falls_between_images_of_equal_confidence():
    is_correct = torch.arange(400) < 200
    assert thresholds.fit_accept_threshold(torch.ones(400), is_correct, 0.95) is None


def test_a_common_class_gets_its_own_threshold_and_a_rare_one_stays_near_a_half():
    labels = torch.zeros(1000, 3)
    labels[:400, 0] = 1
    labels[0, 1] = 1
    logits = 4 * labels - 4 + 0.3 * torch.randn(1000, 3)  # The best threshold is near -2, or 12%.
    common, rare, absent = thresholds.fit_class_thresholds(logits, labels)
    assert 0.08 < common < 0.2
    assert 0.4 < rare < 0.6
    assert absent == 0.5


def test_copies_of_training_images_do_not_make_new_images_unknown():
    def draw(count):
        return functional.normalize(torch.randn(count, 16) + 1, dim=1)

    training = draw(300).repeat(4, 1)
    groups = torch.arange(300).repeat(4)
    threshold = thresholds.fit_unknown_threshold(training, groups, training, groups)

    def unknown_share(embeddings):
        return (
            (mean_of_nearest(cosine_similarities(embeddings, training)) < threshold).double().mean()
        )

    assert 0 < unknown_share(draw(2000)) < 0.04
    assert unknown_share(-draw(100)) == 1


def test_images_of_a_single_group_give_no_threshold_for_unknown():
    training = functional.normalize(torch.randn(100, 8), dim=1)
    groups = torch.zeros(100)
    assert thresholds.fit_unknown_threshold(training, groups, training, groups) is None

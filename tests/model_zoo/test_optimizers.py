"""Muon and the learning-rate schedule."""

import torch
from torch import nn

from pixkiln.model_zoo.recipes import RECIPES
from pixkiln.model_zoo.trainer.optimizers import Muon, lr_factor, orthogonalize


def test_the_tutorial_recipe_halves_its_learning_rate_every_ten_epochs():
    total_steps = 30 * 49
    steps = (0, 489, 490, 979, 980)
    factors = [lr_factor(RECIPES["tutorial"], step, total_steps) for step in steps]
    assert factors == [1, 1, 0.5, 0.5, 0.25]


def test_orthogonalizing_brings_all_singular_values_near_one():
    torch.manual_seed(0)
    row_scales = torch.linspace(1, 4, 32)[:, None]
    matrices = torch.randn(2, 32, 200) * row_scales
    singular_values = torch.linalg.svdvals(orthogonalize(matrices))
    assert singular_values.min() > 0.5
    assert singular_values.max() < 1.3


def test_a_group_without_use_muon_matches_torchs_nesterov_sgd():
    torch.manual_seed(0)
    actual = nn.Parameter(torch.ones(5))
    expected = nn.Parameter(torch.ones(5))
    settings = {"lr": 0.1, "momentum": 0.85, "weight_decay": 0.01}
    muon = Muon([{"params": [actual], **settings}])
    sgd = torch.optim.SGD([expected], nesterov=True, **settings)
    for gradient in torch.randn(4, 5):
        actual.grad = gradient.clone()
        expected.grad = gradient.clone()
        muon.step()
        sgd.step()
    torch.testing.assert_close(actual, expected)

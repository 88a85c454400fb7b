"""The sampler, and the augmentation that its random numbers drive."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from pixkiln.model_zoo.recipes import RECIPES
from pixkiln.model_zoo.trainer.augment import augment, mixup_or_cutmix
from pixkiln.model_zoo.trainer.sampler import Draw, Sampler

CPU = torch.device("cpu")


def random_pixels(count, size):
    torch.manual_seed(0)
    return torch.randint(256, (count, size, size, 3), dtype=torch.uint8)


def test_an_epoch_has_every_image_and_alternate_epochs_flip_it():
    sampler = Sampler(np.zeros(10, int), replace(RECIPES["sprint"], batch_size=4), CPU)
    flips = []
    for step in (0, sampler.steps_per_epoch):
        epoch, _ = sampler.locate(step)
        assert len(epoch.indices) == 12  # The last batch is filled up.
        order = epoch.indices[:10]
        assert sorted(order.tolist()) == list(range(10))
        flips.append(epoch.draws[order.argsort(), Draw.FLIP])
    assert torch.equal(flips[0], 1 - flips[1])


def test_balancing_samples_classes_equally_and_repeats_images_evenly():
    labels = np.array([0] * 300 + [2] * 10)
    recipe = replace(RECIPES["sprint"], batch_size=31, balance=True)
    epoch, _ = Sampler(labels, recipe, CPU).locate(0)
    assert np.bincount(labels[epoch.indices]).tolist() == [155, 0, 155]
    assert set(np.bincount(epoch.indices)[300:]) == {15, 16}


@pytest.mark.parametrize(("fill", "numpy_mode"), [("black", "constant"), ("reflect", "reflect")])
def test_a_shift_equals_padding_and_cropping_each_image(fill, numpy_mode):
    pixels = random_pixels(20, size=8)
    draws = torch.rand(20, len(Draw))
    shifted = augment(pixels, draws, replace(RECIPES["tutorial"], shift=2, shift_fill=fill))
    for image, draw, actual in zip(pixels.numpy(), draws, shifted, strict=True):
        if draw[Draw.FLIP] >= 0.5:
            image = np.fliplr(image)
        padded = np.pad(image, [(2, 2), (2, 2), (0, 0)], numpy_mode)
        top = int(draw[Draw.TOP] * 5)
        left = int(draw[Draw.LEFT] * 5)
        assert np.array_equal(actual, padded[top : top + 8, left : left + 8])


def test_a_crop_equals_pillows_resize_of_the_same_box():
    pixels = random_pixels(2, size=40)
    draws = torch.zeros(2, len(Draw))
    draws[:, Draw.ASPECT] = 0.5  # Square boxes.
    draws[1, Draw.TOP] = 0.999  # The second box is at the bottom.
    cropped = augment(pixels, draws, replace(RECIPES["finetune"], crop_area=0.25))
    for image, top, actual in zip(pixels, (0, 20), cropped, strict=True):
        box = Image.fromarray(image[top : top + 20, :20].numpy())
        expected = np.asarray(box.resize((40, 40), Image.Resampling.BILINEAR), int)
        assert np.abs(actual.numpy() - expected).max() <= 1


@pytest.mark.parametrize("step", [4, 5], ids=["cutmix", "mixup"])
def test_a_labels_weight_is_its_images_fraction_of_the_mix(step):
    white_and_black = torch.stack([torch.ones(3, 16, 16), torch.zeros(3, 16, 16)])
    mixed, weight = mixup_or_cutmix(white_and_black, seed=0, step=step)
    assert 0 < weight < 1
    assert mixed[0].mean().item() == pytest.approx(weight, abs=1e-6)


def test_a_rotation_by_a_quarter_turn_moves_each_pixel_whole():
    pixels = random_pixels(2, 8)
    draws = torch.zeros(2, len(Draw))
    draws[:, Draw.ANGLE] = torch.tensor([0.75, 0.5])
    recipe = replace(RECIPES["convnet"], mirror="never", shift=0, jitter=0, rotation=180)
    turned, kept = augment(pixels, draws, recipe)
    assert torch.allclose(turned, pixels[0].rot90().float(), atol=0.01)
    assert torch.allclose(kept, pixels[1].float(), atol=0.01)


def test_a_stored_job_gets_the_random_numbers_that_it_began_with():
    epoch, _ = Sampler(np.zeros(4, np.int64), RECIPES["resnet"], CPU).locate(0)
    rng = np.random.default_rng([0, 1, 0])
    rng.permutation(4)
    assert np.array_equal(epoch.draws[:, :7], rng.random((4, 7), np.float32))

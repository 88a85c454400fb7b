"""`Classifier.predict` on NumPy arrays and tensors."""

import numpy as np
import pytest
import torch
from PIL import Image

from pixkiln.model_zoo import Classifier
from tests.support.images import encode
from tests.support.models import make_model

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 20, 30, 3), np.uint8)
FIRST = PIXELS[0]
TENSORS = torch.from_numpy(PIXELS).permute(0, 3, 1, 2)
DEEP = FIRST[..., 0].astype(np.uint16) * 4


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return Classifier.load(make_model(tmp_path_factory.mktemp("arrays") / "model"), device="cpu")


def as_files(*arrays):
    return [encode(Image.fromarray(array)) for array in arrays]


@pytest.mark.parametrize(
    ("given", "same_as"),
    [
        (FIRST, [FIRST]),
        (PIXELS, PIXELS),
        (list(PIXELS), PIXELS),
        (FIRST[::-1], [FIRST[::-1]]),
        (FIRST.astype(np.int64), [FIRST]),
        (FIRST / 255, [FIRST]),
        (FIRST[..., 0], [FIRST[..., 0]]),
        (FIRST[..., :1], [FIRST[..., 0]]),
        (FIRST.transpose(2, 0, 1), [FIRST]),
        (np.dstack([FIRST, FIRST[..., 0]]), [np.dstack([FIRST, FIRST[..., 0]])]),
        (DEEP, [DEEP]),
        (TENSORS, PIXELS),
        (TENSORS[0], [FIRST]),
        (torch.from_numpy(FIRST), [FIRST]),
        ((TENSORS / 255).requires_grad_(), PIXELS),
        ((TENSORS / 255).half(), PIXELS),
        (TENSORS[0, :, :, :3], [FIRST[:, :3]]),
        (FIRST[:3], [FIRST[:3]]),
        (PIXELS[:0], []),
    ],
)
def test_an_array_is_predicted_like_the_file_of_the_same_pixels(classifier, given, same_as):
    assert classifier.predict(given, top_k=3) == classifier.predict(as_files(*same_as), top_k=3)


def test_a_deep_array_is_scaled_by_the_models_value_range(tmp_path):
    model = make_model(tmp_path / "model", value_range=(100, 900), decoder_version=2)
    classifier = Classifier.load(model, device="cpu")
    expected = classifier.predict(as_files(DEEP))
    assert classifier.predict(DEEP) == classifier.predict(DEEP.astype(np.float32)) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (FIRST / 127 - 1, "the model normalizes them itself"),
        (FIRST.astype(float), "must be 0 to 1"),
        (FIRST * np.nan, "must be 0 to 1"),
        (FIRST.astype(int) * 2, "must be 0 to 255"),
        (np.zeros((20, 30, 5), np.uint8), "no first or last axis"),
        (np.zeros(9, np.uint8), "neither an image nor a batch"),
        (np.zeros((0, 9, 3), np.uint8), "no pixels"),
        (FIRST > 9, "not an image"),
    ],
)
def test_an_array_that_would_give_a_meaningless_prediction_is_refused(classifier, given, message):
    with pytest.raises(ValueError, match=message):
        classifier.predict(given)


def test_an_array_of_paths_is_a_list_of_paths(classifier, tmp_path):
    (tmp_path / "a.png").write_bytes(*as_files(FIRST))
    for dtype in (str, object):
        paths = np.array([str(tmp_path / "a.png")], dtype)
        assert classifier.predict(paths) == classifier.predict(FIRST)

import io

import numpy as np
import pytest
from PIL import Image

from pixkiln.tasks.reports.figures import confusion_matrix


@pytest.mark.parametrize(
    ("counts", "has_mistakes"), [([[5, 0], [0, 5]], False), ([[5, 0], [5, 0]], True)]
)
def test_a_mistake_has_another_colour_than_a_correct_prediction(counts, has_mistakes):
    png = confusion_matrix(np.array(counts), ["a", "b"], ["a", "b"])
    pixels = np.array(Image.open(io.BytesIO(png)).convert("RGB"), dtype=int)
    redness = pixels[..., 0] - pixels[..., 2]
    assert (redness < -50).any()
    assert (redness > 50).any() == has_mistakes

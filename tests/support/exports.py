"""Running an exported model as its user would."""

import json
import math

import numpy as np

from pixkiln.model_zoo.card import Preprocessing
from pixkiln.model_zoo.images.decoder import read_pixels


def onnx_predictions(path, images):
    """Returns the images' labels, and their confidences."""
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    card = json.loads(session.get_modelmeta().custom_metadata_map["model.json"])
    preprocessing = Preprocessing(size=card["preprocessing"]["size"])
    pixels = np.stack([read_pixels(image, preprocessing) for image in images])
    batches = np.array_split(pixels, math.ceil(len(pixels) / 500))
    probabilities = np.concatenate([session.run(None, {"pixels": batch})[0] for batch in batches])
    labels = [card["classes"][number] for number in probabilities.argmax(1)]
    return labels, probabilities.max(1)

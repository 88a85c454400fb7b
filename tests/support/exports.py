"""Running an exported model as its user would."""

import json

import numpy as np

from pixkiln.model_zoo.card import Preprocessing
from pixkiln.model_zoo.images.decoder import read_image, read_pixels


def onnx_predictions(path, images, *, graph_resizes=False):
    """Returns the labels and the confidences of these files."""
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    card = json.loads(session.get_modelmeta().custom_metadata_map["model.json"])
    preprocessing = Preprocessing(size=card["preprocessing"]["size"])
    names = [output.name for output in session.get_outputs()]
    labels, confidences = [], []
    for image in images:
        decoded = read_image(image) if graph_resizes else read_pixels(image, preprocessing)
        pixels = np.asarray(decoded)[None]
        outputs = dict(zip(names, session.run(None, {"pixels": pixels}), strict=True))
        (index,) = outputs.get("label", outputs["probabilities"].argmax(1))
        labels.append(card["classes"][index])
        confidences.append(outputs["probabilities"][0, index])
    return labels, np.array(confidences)


def opencv_outputs(path, pixels, names=("probabilities",)):
    import cv2

    network = cv2.dnn.readNetFromONNX(str(path))
    network.setInput(pixels)
    return network.forward(list(names))

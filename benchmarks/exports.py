"""Whether an ONNX export, given decoded pixels, predicts as pixkiln does from the file.

python -m benchmarks.exports [--sets NAME...] [--models NAME...] [--images COUNT] [--keep FOLDER]

By default this trains each model on each set of the photo suite, and compares on all test images.
The suite's photos are small, so a quarter as many are also enlarged, with noise, and saved as JPEG.
"""

import argparse
import io
import random
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from benchmarks.photo_features import SETS, photo_suite, sample_of
from benchmarks.rig import check_targets
from pixkiln.model_zoo import Classifier, read_image
from pixkiln.model_zoo.card import read_card
from pixkiln.model_zoo.images.decoder import read_pixels
from pixkiln.tasks import TrainParameters, fetch_dataset, prepare_dataset
from pixkiln.tasks.evaluation.calibration import calibrate
from pixkiln.tasks.evaluation.exporting import export
from pixkiln.tasks.evaluation.onnx_session import open_session
from pixkiln.tasks.jobs.jobs import Job, JobRecord
from pixkiln.tasks.jobs.staging import job_settings, stage
from pixkiln.tasks.planning.plan import make_plan
from pixkiln.tasks.planning.request import check_request
from pixkiln.tasks.runtime.text import write_csv
from tests.support.jobs import train_in_process

MODELS = {
    "probe": {},
    "compact": {"recipe": "compact"},
    "resnet": {"recipe": "probe", "model": "resnet18"},
    "sprint": {"recipe": "sprint", "batch_size": 32},
}
MIN_AGREEMENT = 0.995
MAX_DIFFERENCE = 0.02
OPENCV_IMAGES = 4


def train(photos, model, count, folder):
    """The steps of a train run that make the model, in this process."""
    table = photos.with_suffix(".csv")
    labels = sample_of(photos, count)
    write_csv(table, ("path", "label"), ((str(path), labels[path]) for path in labels))
    request = check_request(TrainParameters(dataset=str(table), **MODELS[model]))
    data = prepare_dataset.fn(fetch_dataset.fn(request.dataset), request)
    plan = make_plan(request.recipes, data, None, gpu=False)
    folder.mkdir(parents=True, exist_ok=True)
    job = Job(model, JobRecord(settings=job_settings(model, plan, data)), folder)
    stage(job, plan, data, request.params, flow_run_url="").write(folder)
    train_in_process(folder)
    calibrate(folder, data, request.params.target_accuracy, tries_cascade=True)


def trained(photos, model, count, folder):
    """The model's folder and its export. Those that `folder` has are reused."""
    if not (folder / "model").exists():
        train(photos, model, count, folder)
    if not (folder / "model.onnx").exists():
        export(folder / "model", "onnx", folder / "model.onnx")
    return folder / "model", folder / "model.onnx"


def enlarged(content, rng):
    """From 2 to 10 times as wide, which takes in every reduction that the JPEG decoder has."""
    image = read_image(content)
    factor = 2 * 5 ** rng.random()
    pixels = np.asarray(image.resize([round(factor * side) for side in image.size]), np.int16)
    noisy = pixels + rng.integers(-6, 7, (*pixels.shape[:2], 1), np.int16)
    jpeg = io.BytesIO()
    Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(jpeg, "JPEG", quality=90)
    return jpeg.getvalue()


def compare(classifier, session, files):
    """For each file: whether the labels agree, and the largest difference in a probability."""
    rows = []
    for content in files:
        (expected,) = classifier.predict(content, top_k=len(classifier.classes))
        wanted = [dict(expected.top_k)[name] for name in classifier.classes]
        (found,) = session.run(None, {"pixels": np.asarray(read_image(content))[None]})[0]
        rows.append(
            (classifier.classes[found.argmax()] == expected.label, abs(found - wanted).max())
        )
    return rows


def opencv_difference(model, path, session, files):
    preprocessing = read_card(model).preprocessing
    pixels = np.stack([read_pixels(content, preprocessing) for content in files])
    network = cv2.dnn.readNetFromONNX(str(path))
    network.setInput(pixels)
    return abs(network.forward() - session.run(None, {"pixels": pixels})[0]).max()


def check(title, rows):
    agrees, differences = np.transpose(rows)
    text = (
        f"{title}: {agrees.sum():.0f} of {len(rows)} labels agree; probabilities differ by at most "
        f"{differences.max():.4f}, and by over {MAX_DIFFERENCE} on "
        f"{(differences > MAX_DIFFERENCE).sum()} images"
    )
    print(text, flush=True)
    return text, agrees.mean() >= MIN_AGREEMENT and differences.max() <= MAX_DIFFERENCE


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", default=SETS)
    parser.add_argument("--models", nargs="+", default=MODELS, choices=MODELS)
    parser.add_argument("--images", type=int, default=700, help="To train on, and to compare on.")
    parser.add_argument("--keep", type=Path, help="Keep the models here, and reuse them.")
    arguments = parser.parse_args()
    checks = []
    with photo_suite(None, arguments.sets, ("train", "test")) as suite:
        for model in arguments.models:
            small, large, in_opencv = [], [], []
            for name in arguments.sets:
                kept = (arguments.keep or suite).absolute() / f"{name}-{model}"
                folder, path = trained(suite / name, model, arguments.images, kept)
                paths = sorted(suite.glob(f"{name}/test/*/*"))
                random.Random(0).shuffle(paths)
                files = [each.read_bytes() for each in paths[: arguments.images]]
                classifier, session = Classifier.load(folder, device="cpu"), open_session(path)
                rng = np.random.default_rng(0)
                small += compare(classifier, session, files)
                large += compare(classifier, session, (enlarged(each, rng) for each in files[::4]))
                in_opencv.append(opencv_difference(folder, path, session, files[:OPENCV_IMAGES]))
            text = f"{model} in OpenCV {cv2.__version__}: differs by at most {max(in_opencv):.1g}"
            print(text, flush=True)
            checks += [check(model, small), check(f"{model}, enlarged", large)]
            checks.append((text, max(in_opencv) < 1e-3))
    check_targets(*checks)


if __name__ == "__main__":
    main()

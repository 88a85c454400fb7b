"""`make bench`: times pixkiln against baselines on real data.

`python -m benchmarks.speed NAME...` runs only the named benchmarks. `BENCHMARKS` lists the names.
"""

import shutil
import statistics
import sys
import time
import uuid
from collections import Counter
from functools import partial

from benchmarks.quality_table import PHOTO_SUITE
from benchmarks.rig import CIFAR, scratch_site
from benchmarks.table import Row, publish
from benchmarks.workloads import PHOTO_COUNT, Workloads
from pixkiln.model_zoo.recipes import RECIPES
from tests.support.hosts import two_hosts
from tests.support.models import make_model
from tests.support.ray_cluster import RayCluster
from tests.support.site import wait_for

TUTORIAL_ACCURACY = 0.7119
SPRINT_FLAGS = ("--epochs", 0.9, "--batch-size", 160)
"""Chosen on the validation split, where three seeds average 71.3% with test-time flips."""
CIFAR_TRAIN_IMAGES = 50_000
REPEATS = 3
IDLE_SECONDS = 60
RAY_PHOTOS = 1000


def interleave(*measurements):
    """Repeat the measurements in turn, so that a change in the machine's speed affects them all.

    Returns a list of results for each.
    """
    results = [[] for _ in measurements]
    for _ in range(REPEATS):
        for values, measure in zip(results, measurements, strict=True):
            values.append(measure())
    return results


def seconds_to_run(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def seconds_per_thousand(work, recipe, steps, ranks=1, log_every=1, **variables):
    """pixkiln's seconds for 1,000 images, from the trainer's first metrics event to its last."""
    batch_size = RECIPES[recipe].batch_size
    epochs = steps * batch_size / CIFAR_TRAIN_IMAGES
    job = work.copy_job(work.cifar_job, recipe, log_every, epochs=epochs)
    first, *_, last = work.run_job(job, ranks, **variables)
    images = (last["step"] - first["step"]) * batch_size
    return 1000 * (last["time"] - first["time"]) / images


def accuracy(work):
    flags = ["--dataset", CIFAR, *SPRINT_FLAGS]
    results = [work.site.json("train", *flags, "--seed", seed) for seed in range(REPEATS)]
    accuracies = [result["accuracy"] for result in results]
    print("  sprint:", *(f"{value:.2%}" for value in accuracies), flush=True)
    assert statistics.mean(accuracies) >= TUTORIAL_ACCURACY

    # The baseline runs only once, because it takes over five minutes.
    baseline = [work.run_baseline("time_to_accuracy", work.cifar_arrays)]
    pixkiln = [result["train_seconds"] for result in results]
    yield Row("Training to 71.19% on CIFAR-10", baseline, pixkiln, target=50, goal=150)


def throughput(work):
    plain, lightning, pixkiln = interleave(
        partial(work.run_baseline, "plain_steps", work.cifar_arrays, 64),
        partial(work.run_baseline, "lightning_steps", work.cifar_arrays, 64),
        partial(seconds_per_thousand, work, "tutorial", steps=8),
    )
    title = "The tutorial's recipe, 1,000 images"
    yield Row(f"{title}: its own loop", plain, pixkiln, target=2.2, goal=4)
    yield Row(f"{title}: Lightning", lightning, pixkiln, target=2.5, goal=4)


def limit(work):
    """How close real steps come to steps that reuse one batch, and so load no data."""
    in_memory = []
    real = []
    for _ in range(REPEATS):
        job = work.copy_job(work.cifar_job, "sprint", epochs=0.25)
        in_memory_seconds, real_seconds = work.run_part("share_of_the_limit", job)
        in_memory.append(in_memory_seconds)
        real.append(real_seconds)
    title = "Steps on one batch in memory, and real ones"
    yield Row(title, in_memory, real, target=0.967, goal=0.99)


def pipeline(work):
    flags = ["--recipe", "tutorial", "--image-size", 224, "--epochs", 0.01, "--batch-size", 4]
    job = work.copy_job(work.train(work.photos, *flags), "finetune", batch_size=16)
    baseline, pixkiln = interleave(
        partial(work.run_baseline, "photo_epoch", work.photos),
        lambda: PHOTO_COUNT * work.run_part("photo_epoch", job),
    )
    title = f"Input pipeline, {PHOTO_COUNT} photos of 8 megapixels"
    yield Row(title, baseline, pixkiln, target=146, goal=300)


def time_prediction(work, folder, network, size):
    model = make_model(work.site.folder / network, tuple("0123456789"), network, size)
    run_baseline = partial(work.run_baseline, "predict", folder, model / "weights.pt", size)
    workers = min((0, 2), key=run_baseline)  # The baseline gets whichever number is faster.
    return interleave(
        partial(run_baseline, workers), partial(work.run_part, "predict", folder, model)
    )


def photo_prediction(work):
    baseline, pixkiln = time_prediction(work, work.photos, "resnet18", 224)
    yield Row(f"Prediction, ResNet-18, {PHOTO_COUNT} photos", baseline, pixkiln, target=3, goal=5)


def small_prediction(work):
    baseline, pixkiln = time_prediction(work, work.cifar_test_folder, "simple_cnn", 32)
    yield Row("Prediction, 10,000 CIFAR files", baseline, pixkiln, target=3.5, goal=6)


def default_prediction(work):
    """A cascade's speed depends on its images, so each set's own model predicts its test images.

    The baseline is the probe alone, in ONNX Runtime. Each model runs once, as that takes minutes.
    """
    probe, compact = (
        make_model(work.site.folder / name, tuple("012345"), RECIPES[name].network, 224)
        for name in ("probe", "compact")
    )
    totals = Counter()
    for name in PHOTO_SUITE:
        models = {"probe": probe, "default": work.default_model(name), "compact": compact}
        for title, model in models.items():
            seconds = work.run_part("predict", work.photo_suite / name / "test", model)
            print(f"  {name}, {title}: {seconds:.1f} s", flush=True)
            totals[title] += seconds
    title = "Prediction, 2,000 photos: the probe alone, and"
    yield Row(f"{title} the default", [totals["probe"]], [totals["default"]], target=3, goal=10)
    yield Row(f"{title} compact", [totals["probe"]], [totals["compact"]], target=10, goal=30)


def ray_nodes(work):
    """Each runs once, from listing to the output. Starting the actors is timed. It needs root."""
    folder = work.site.folder / "ray"
    (folder / "photos").mkdir(parents=True)
    originals = sorted(work.small_photos.iterdir())[:RAY_PHOTOS]
    photos = [shutil.copy(path, folder / "photos") for path in originals]
    model = make_model(folder / "model", tuple("012345"), RECIPES["probe"].network, 224)

    with two_hosts(folder / "hosts", sys.executable) as (hosts, _):
        # The nodes share a home, so that one untimed run converts the model for both.
        cluster = RayCluster(folder, hosts, home=folder / "home", pin_cores=True)
        cluster.configure()

        def seconds(images):
            result = cluster.predict(model, folder / f"{uuid.uuid4()}.csv", images)
            assert result.get("scored"), result
            return [result["seconds"]]

        cluster.start(0)
        seconds(photos[0])
        one_node = seconds(folder / "photos")
        cluster.start(1)
        two_nodes = seconds(folder / "photos")
    title = f"Prediction, {len(photos):,} photos: one Ray node of one core, and two"
    yield Row(title, one_node, two_nodes, target=1.7, goal=1.95)


def retraining(work):
    """Whole commands, each run once: on a set without a twentieth of its images, and with them."""
    dataset = work.photo_suite / "trash"
    later_images = {path: path.read_bytes() for path in sorted(dataset.glob("*/*/*"))[::20]}
    for path in later_images:
        path.unlink()
    first = seconds_to_run(work.train, dataset)
    for path, content in later_images.items():
        path.write_bytes(content)
    second = seconds_to_run(work.train, dataset)
    yield Row("Training on photos, and retraining with 5% more", [first], [second], 4, 10)


def one_image(work):
    image = next(work.cifar_test_folder.glob("*/*"))
    weights = work.cifar_job / "model/weights.pt"
    work.site.pixkiln("predict", image, "--model", "simple")  # This converts the model.
    baseline, pixkiln = interleave(
        partial(seconds_to_run, work.run_baseline, "one_image", image, weights),
        partial(seconds_to_run, work.site.pixkiln, "predict", image, "--model", "simple"),
    )
    yield Row("One image from the command line", baseline, pixkiln, target=6.8, goal=15)


def ranks(work):
    """One epoch, with metrics logged as often as in a default run."""
    measure = partial(
        seconds_per_thousand, work, "sprint", steps=195, log_every=10, OMP_NUM_THREADS="1"
    )
    one_rank, two_ranks = interleave(partial(measure, ranks=1), partial(measure, ranks=2))
    title = "One rank of one thread, and two, 1,000 images"
    yield Row(title, one_rank, two_ranks, target=1.5, goal=1.9)


def start(work):
    """The time until the first training step."""
    site = work.site
    cifar_job = work.cifar_job
    site.up()

    def with_torchrun():
        job = work.copy_job(cifar_job, "sprint", epochs=0.005)
        started = time.time()
        return work.run_job(job, ranks=1)[0]["time"] - started

    def with_deployment():
        job_id = uuid.uuid4().hex
        parameters = [f"dataset={CIFAR}", "epochs=0.005", f"job_id={job_id}"]
        flags = [f"-p{parameter}" for parameter in parameters]
        started = time.time()
        site.prefect("deployment", "run", "train/cifar", *flags)
        wait_for(lambda: site.events(job_id, "metrics"))
        site.finish(site.record(job_id)["flow_run_ids"][0])
        return site.events(job_id, "metrics")[0]["time"] - started

    bare, deployed = interleave(with_torchrun, with_deployment)
    title = "Bare torchrun, and a deployment, to the first step"
    yield Row(title, bare, deployed, target=1 / 2, goal=1 / 1.1)


def idle(work):
    """The baseline is the time that passes, so a ratio of 20 is a twentieth of a core."""
    work.site.up()
    time.sleep(IDLE_SECONDS)  # The servers finish what earlier runs have left them.
    processes = work.site.processes()

    def cpu_seconds():
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before = cpu_seconds()
    time.sleep(IDLE_SECONDS)
    used = cpu_seconds() - before
    yield Row("A minute, and the idle stack's CPU time in it", [IDLE_SECONDS], [used], 20, 50)


BENCHMARKS = {
    "accuracy": accuracy,
    "throughput": throughput,
    "limit": limit,
    "pipeline": pipeline,
    "photo_prediction": photo_prediction,
    "small_prediction": small_prediction,
    "retraining": retraining,  # Before anything else has trained on its images.
    "default_prediction": default_prediction,
    "ray_nodes": ray_nodes,
    "one_image": one_image,
    "ranks": ranks,
    # These must be last: they leave the stack up, which would slow the others.
    "start": start,
    "idle": idle,
}


def measure_rows(work, names):
    for name in names:
        yield from BENCHMARKS[name](work)


if __name__ == "__main__":
    with scratch_site() as site:
        publish(measure_rows(Workloads(site), sys.argv[1:] or BENCHMARKS))

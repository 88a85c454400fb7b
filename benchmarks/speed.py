"""`make bench`: pixkiln and each baseline, in turn, on real data. Name rows to run only those."""

import json
import shutil
import statistics
import subprocess
import sys
import time
import uuid
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from benchmarks.rig import CIFAR, files_of, opened, scratch_site
from benchmarks.table import Row, publish
from pixkiln.model_zoo._job import JobSpec
from pixkiln.model_zoo._recipes import RECIPES
from pixkiln.tasks._launch.command import torchrun
from tests.support.images import REAL_DATA, write
from tests.support.jobs import events_in
from tests.support.models import make_model
from tests.support.site import wait_for

ROOT = Path(__file__).parents[1]
TARGET, SPRINT_EPOCHS, TURNS, PHOTOS = 0.7119, 1.1, 3, 96


def in_turn(*calls):
    return list(zip(*([call() for call in calls] for _ in range(TURNS)), strict=True))


def timed(call, *arguments):
    began = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - began


class Bench:
    def __init__(self, site):
        self.site, self.files = site, files_of(CIFAR)

    def python(self, *arguments, **variables):
        command, variables = [sys.executable, *map(str, arguments)], self.site.env | variables
        return subprocess.check_output(command, cwd=ROOT, env=variables, text=True)

    def peer(self, *arguments):
        return json.loads(self.python("-m", "benchmarks.peers", *arguments).splitlines()[-1])

    def part(self, *arguments):
        return json.loads(self.python("-m", "benchmarks.parts", *arguments).splitlines()[-1])

    @cached_property
    def arrays(self):
        classes, arrays = sorted({name.split("/")[1] for name in self.files}), {}
        for split in ("train", "test"):
            names = [name for name in self.files if name.startswith(split)]
            arrays[split] = np.stack([opened(self.files[name]) for name in names])
            arrays[f"{split}_labels"] = [classes.index(name.split("/")[1]) for name in names]
        np.savez(path := self.site.folder / "cifar.npz", **arrays)
        return path

    @cached_property
    def photos(self):
        """Bytes after a JPEG's end make it another file, with the same cost to decode."""
        originals = [path.read_bytes() for path in sorted(REAL_DATA.glob("phone/*.jpg"))]
        files = {f"{n % 2}/{n}.jpg": originals[n % 2] + b"%d" % n for n in range(PHOTOS)}
        return write(self.site.folder / "photos", files)

    @cached_property
    def small_files(self):
        tests = {name: content for name, content in self.files.items() if name.startswith("test")}
        return write(self.site.folder, tests) / "test"

    @cached_property
    def cifar_job(self):
        flags = "--recipe", "tutorial", "--epochs", 0.02, "--name", "simple"
        return (
            self.site.home / "jobs" / self.site.json("train", "--dataset", CIFAR, *flags)["job_id"]
        )

    def like(self, job, recipe, log_every=1, **changes):
        """A copy of a job that the flow has staged, with another recipe."""
        folder = Path(shutil.copytree(job, self.site.folder / uuid.uuid4().hex))
        spec, recipe = JobSpec.read(folder), replace(RECIPES[recipe], **changes)
        card = replace(spec.card, network=recipe.network)
        replace(spec, recipe=recipe, card=card, log_every=log_every).write(folder)
        return folder

    def seconds_per_thousand(self, recipe, steps, ranks=1, log_every=1, **variables):
        """From the ranks' own events, after the first of them."""
        epochs = steps * RECIPES[recipe].batch_size / 50_000
        job = self.like(self.cifar_job, recipe, log_every, epochs=epochs)
        command = torchrun("", str(job), ranks)
        first, *_, last = events_in(self.python(*command[1:], **variables), "metrics")
        images = (last["step"] - first["step"]) * RECIPES[recipe].batch_size
        return 1000 * (last["time"] - first["time"]) / images

    def accuracy(self):
        flags = "--dataset", CIFAR, "--epochs", SPRINT_EPOCHS
        runs = [self.site.json("train", *flags, "--seed", seed) for seed in range(TURNS)]
        scores = [run["accuracy"] for run in runs]
        print("  sprint:", *(f"{score:.2%}" for score in scores), flush=True)
        assert statistics.mean(scores) >= TARGET
        baseline = [self.peer("time_to_accuracy", self.arrays)]  # Once: it takes over five minutes.
        ours = [run["train_seconds"] for run in runs]
        yield Row("Training to 71.19% on CIFAR-10", baseline, ours, 30, 100)

    def throughput(self):
        plain, lightning, ours = in_turn(
            partial(self.peer, "plain_steps", self.arrays, 64),
            partial(self.peer, "lightning_steps", self.arrays, 64),
            partial(self.seconds_per_thousand, "tutorial", 8),
        )
        yield Row("The tutorial's recipe, 1,000 images: its own loop", plain, ours, 2, 3)
        yield Row("The tutorial's recipe, 1,000 images: Lightning", lightning, ours, 2, 3)

    def limit(self):
        job = partial(self.like, self.cifar_job, "sprint", epochs=0.25)
        (pairs,) = in_turn(lambda: self.part("share_of_the_limit", job()))
        yield Row(
            "Steps on one batch in memory, and real ones", *zip(*pairs, strict=True), 0.95, 0.99
        )

    def pipeline(self):
        flags = "--recipe", "tutorial", "--image-size", 224, "--epochs", 0.01, "--batch-size", 4
        staged = self.site.json("train", "--dataset", self.photos, *flags)["job_id"]
        job = self.like(self.site.home / "jobs" / staged, "finetune", batch_size=16)
        times = in_turn(
            partial(self.peer, "photo_epoch", self.photos),
            lambda: PHOTOS * self.part("photo_epoch", job),
        )
        yield Row(f"Input pipeline, {PHOTOS} photos of 8 megapixels", *times, 20, 100)

    def _prediction(self, title, folder, network, size, *targets):
        model = make_model(self.site.folder / network, tuple("0123456789"), network, size)
        peer = partial(self.peer, "predict", folder, model / "weights.pt", size)
        workers = min((0, 2), key=peer)  # Whichever suits the baseline.
        times = in_turn(partial(peer, workers), partial(self.part, "predict", folder, model))
        yield Row(title, *times, *targets)

    def photo_prediction(self):
        title = f"Prediction, ResNet-18, {PHOTOS} photos"
        return self._prediction(title, self.photos, "resnet18", 224, 2.5, 5)

    def small_prediction(self):
        title = "Prediction, 10,000 CIFAR files"
        return self._prediction(title, self.small_files, "simple_cnn", 32, 2, 4)

    def one_image(self):
        image, weights = next(self.small_files.glob("*/*")), self.cifar_job / "model/weights.pt"
        times = in_turn(
            partial(timed, self.peer, "one_image", image, weights),
            partial(timed, self.site.pixkiln, "predict", image, "--model", "simple"),
        )
        yield Row("One image from the command line", *times, 1, 3)

    def ranks(self):
        """An epoch, with a point logged as often as in a default run."""
        run = partial(self.seconds_per_thousand, "sprint", 195, log_every=10, OMP_NUM_THREADS="1")
        times = in_turn(partial(run, ranks=1), partial(run, ranks=2))
        yield Row("One rank of one thread, and two, 1,000 images", *times, 1.7, 1.9)

    def start(self):
        site, job = self.site, self.cifar_job
        site.up()

        def bare():
            command, began = (
                torchrun("", str(self.like(job, "sprint", epochs=0.005)), 1),
                time.time(),
            )
            return events_in(self.python(*command[1:]), "metrics")[0]["time"] - began

        def deployed():
            name, began = uuid.uuid4().hex, time.time()
            asked = f"dataset={CIFAR}", "epochs=0.005", "log_every=1", f"job_id={name}"
            site.prefect("deployment", "run", "train/cifar", *(f"-p{pair}" for pair in asked))
            wait_for(lambda: site.events(name, "metrics"))
            site.finish(site.record(name)["flow_run_ids"][0])
            return site.events(name, "metrics")[0]["time"] - began

        yield Row(
            "Bare torchrun, and a deployment, to the first step",
            *in_turn(bare, deployed),
            1 / 3,
            1 / 1.5,
        )


ROWS = (
    *("accuracy", "throughput", "limit", "pipeline", "photo_prediction", "small_prediction"),
    *("one_image", "ranks", "start"),  # The last leaves the stack up.
)

if __name__ == "__main__":
    with scratch_site() as site:
        bench = Bench(site)
        publish(row for name in sys.argv[1:] or ROWS for row in getattr(bench, name)())

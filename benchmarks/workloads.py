"""The datasets and jobs that `speed.py` measures, and the processes in which it runs them."""

import io
import json
import os
import shutil
import subprocess
import sys
import uuid
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.rig import CIFAR, read_archive_files
from pixkiln.model_zoo.job import JobSpec
from pixkiln.model_zoo.recipes import RECIPES
from pixkiln.tasks.jobs.launcher import torchrun
from tests.support.images import REAL_DATA, write
from tests.support.jobs import events_in

ROOT = Path(__file__).parents[1]
PHOTO_COUNT = 96


class Workloads:
    """Each dataset and job is made on first use, in the site's folder, and then shared."""

    def __init__(self, site):
        self.site = site
        self._cifar_files = read_archive_files(CIFAR)  # Paths have the form SPLIT/CLASS/FILE.

    @cached_property
    def cifar_arrays(self):
        """The path of an .npz file with CIFAR-10's pixels and labels, for the baselines."""
        classes = sorted({_class_name(name) for name in self._cifar_files})
        arrays = {}
        for split in ("train", "test"):
            files = self._cifar_split(split)
            arrays[split] = np.stack([_decode(content) for content in files.values()])
            arrays[f"{split}_labels"] = [classes.index(_class_name(name)) for name in files]
        path = self.site.folder / "cifar.npz"
        np.savez(path, **arrays)
        return path

    @cached_property
    def cifar_test_folder(self):
        return write(self.site.folder, self._cifar_split("test")) / "test"

    def _cifar_split(self, split):
        files = self._cifar_files
        return {name: content for name, content in files.items() if name.startswith(split)}

    @cached_property
    def photos(self):
        """A folder with two classes, each made of copies of one phone photo."""
        originals = [path.read_bytes() for path in sorted(REAL_DATA.glob("phone/*.jpg"))]
        files = {}
        for index in range(PHOTO_COUNT):
            label = index % 2
            # Bytes after a JPEG's end make it a different file, with the same cost to decode.
            files[f"{label}/{index}.jpg"] = originals[label] + str(index).encode()
        return write(self.site.folder / "photos", files)

    @cached_property
    def photo_suite(self):
        """A folder with one dataset for each set of the photo suite."""
        folder = self.site.folder / "suite"
        for archive in REAL_DATA.glob("photos/*.tar.gz"):
            write(folder, read_archive_files(archive))
        return folder

    @cached_property
    def small_photos(self):
        """The suite's 2,000 single-label test images, whose shorter side is 224 px."""
        paths = sorted(self.photo_suite.glob("*/test/*/*"))
        files = {f"{number}{path.suffix}": path.read_bytes() for number, path in enumerate(paths)}
        return write(self.site.folder / "small_photos", files)

    @cached_property
    def cifar_job(self):
        """The folder of a very short job on CIFAR-10. Its model is the champion of "simple"."""
        job = self.train(CIFAR, "--recipe", "tutorial", "--epochs", 0.02, "--name", "simple")
        self.site.pixkiln("promote", "simple", 1)  # It may not beat guessing.
        return job

    def default_model(self, name):
        """For a set of the photo suite. BENCHMARK_RUNS may name a folder of `quality.py`'s."""
        if runs := os.environ.get("BENCHMARK_RUNS"):
            return Path(runs, f"pixkiln-{name}/output/model")
        return self.train(self.photo_suite / name) / "model"

    def train(self, dataset, *flags):
        """Run `pixkiln train`, and return the job's folder."""
        result = self.site.json("train", "--dataset", dataset, *flags)
        return self.site.home / "jobs" / result["job_id"]

    def copy_job(self, job, recipe_name, log_every=1, **recipe_changes):
        """Copy the folder of a job that the flow has staged, and give the copy another recipe."""
        folder = shutil.copytree(job, self.site.folder / uuid.uuid4().hex)
        spec = JobSpec.read(folder)
        recipe = replace(RECIPES[recipe_name], **recipe_changes)
        card = replace(spec.card, network=recipe.network)
        replace(spec, recipe=recipe, card=card, log_every=log_every).write(folder)
        return folder

    def run_job(self, job, ranks, **variables):
        """Run a job under torchrun, without a flow. Returns its metrics events."""
        output = self._run(torchrun(sys.executable, str(job), ranks), variables)
        return events_in(output, "metrics")

    def run_baseline(self, function, *arguments):
        """Call a function of `peers.py` in a new process, and return its result."""
        return self._call_in_process("benchmarks.peers", function, *arguments)

    def run_part(self, function, *arguments):
        """Call a function of `parts.py`, which times a part of pixkiln, in a new process."""
        return self._call_in_process("benchmarks.parts", function, *arguments)

    def _call_in_process(self, module, *arguments):
        output = self._run([sys.executable, "-m", module, *map(str, arguments)], {})
        return json.loads(output.splitlines()[-1])

    def _run(self, command, variables):
        return subprocess.check_output(command, cwd=ROOT, env=self.site.env | variables, text=True)


def _class_name(path):
    return path.split("/")[1]


def _decode(content):
    return Image.open(io.BytesIO(content)).convert("RGB")

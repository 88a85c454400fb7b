"""A review's time and memory at 10,000 and 100,000 images, apart from the backbone's pass.

python -m benchmarks.review_scale

The images are CIFAR-10's, and mirrored copies of them. The backbone takes the same time for every
image, and would take hours here. So the cache is filled beforehand with generated features of the
real width, which separate the classes about as well as real ones.
"""

import io
import os
import tarfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import chain, islice
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import psutil
from PIL import Image, ImageOps

from benchmarks.photo_features import prepare
from benchmarks.rig import CIFAR, check_targets, read_archive_files, scratch_site
from pixkiln.tasks.data import prepared
from pixkiln.tasks.data.manifest import SPLITS
from pixkiln.tasks.embeddings.store import EmbeddingStore
from pixkiln.tasks.reports.review import FILE_PICTURES, review_page
from pixkiln.tasks.review.files import write_review
from pixkiln.tasks.review.findings import review_dataset
from tests.support.images import encode

COUNTS = (10_000, 100_000)
IMAGE_SIZE = 32
FEATURE_WIDTH = 5760
LATENT_WIDTH = 64
PART_IMAGES = 5000


def write_archive(path, files, count):
    def mirrored(content):
        return encode(ImageOps.mirror(Image.open(io.BytesIO(content))), "JPEG")

    contents = chain(files, ((name, mirrored(content)) for name, content in files))
    with tarfile.open(path, "w") as archive:
        for number, (name, content) in enumerate(islice(contents, count)):
            member = tarfile.TarInfo(f"{Path(name).parent.name}/{number}.jpg")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def cpu_seconds_with_helpers():
    processes = [psutil.Process(), *psutil.Process().children()]
    return sum(sum(process.cpu_times()[:4]) for process in processes)


def decode_and_fill_cache(dataset):
    """Returns the CPU seconds of listing and decoding."""
    start = cpu_seconds_with_helpers()
    images = prepare(dataset, image_size=IMAGE_SIZE)
    seconds = cpu_seconds_with_helpers() - start
    rng = np.random.default_rng(0)
    centres = 0.45 * rng.standard_normal((10, LATENT_WIDTH), np.float32)
    mixing = rng.standard_normal((LATENT_WIDTH, FEATURE_WIDTH), np.float32)
    digests = prepared.split_digests(images.data, *SPLITS)
    labels = prepared.split_rows(images.data, *SPLITS)["label"]
    store = EmbeddingStore.for_training(images.plan(gpu=False))
    for first in range(0, len(digests), PART_IMAGES):
        part = slice(first, first + PART_IMAGES)
        latent = centres[labels[part]]
        latent += rng.standard_normal(latent.shape, np.float32)
        store.add(digests[part], (latent @ mixing).astype(np.float16))
    return seconds


def review(dataset):
    """Returns the CPU seconds, and the peak of the memory that is not a mapped file, in MB."""
    peak = 0

    def watch_memory():
        nonlocal peak
        while True:
            memory = psutil.Process().memory_info()
            peak = max(peak, memory.rss - memory.shared)
            time.sleep(0.05)

    threading.Thread(target=watch_memory, daemon=True).start()
    start = time.process_time()
    findings = review_dataset(prepare(dataset, image_size=IMAGE_SIZE))
    folder = dataset.with_suffix("")
    write_review(folder, findings, "\n".join(review_page(findings, folder, FILE_PICTURES)))
    return time.process_time() - start, peak / 1e6


def in_new_process(function, dataset):
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(function, dataset).result()


def main():
    files = [item for item in read_archive_files(CIFAR).items() if item[0].endswith(".jpg")]
    files = [files[index] for index in np.random.default_rng(0).permutation(len(files))]
    figures = []
    for count in COUNTS:
        with scratch_site() as site:
            os.environ["PIXKILN_HOME"] = str(site.home)
            dataset = site.folder / "images.tar"
            write_archive(dataset, files, count)
            decoding = in_new_process(decode_and_fill_cache, dataset)
            seconds, megabytes = in_new_process(review, dataset)
        figures.append((seconds, megabytes))
        print(
            f"{count:,} images: {decoding:.0f} CPU-s to decode, {seconds:.0f} CPU-s to review, "
            f"{megabytes:,.0f} MB",
            flush=True,
        )
    time_ratio, memory_ratio = np.divide(figures[1], figures[0])
    check_targets(
        (f"Ten times the images take {time_ratio:.1f} times the time", time_ratio < 10),
        (f"and {memory_ratio:.1f} times the memory", memory_ratio < 2),
    )


if __name__ == "__main__":
    main()

"""How many planted near-duplicates are found, and how the search's time grows with the images.

python -m benchmarks.near_duplicates
"""

import io
import time

import numpy as np
from PIL import Image

from benchmarks.photo_features import SETS, photo_suite, prepare
from benchmarks.rig import CIFAR, check_targets, read_archive_files
from pixkiln.model_zoo.images.packs import PackedImages
from pixkiln.tasks.data.near_duplicates import find_near_duplicates
from tests.support.images import write
from tests.support.scenes import shot

PLANTED = 200
FRAMES = 4
FILTERS = [Image.Resampling[name] for name in ("NEAREST", "BILINEAR", "BICUBIC", "LANCZOS")]


def groups_in(folder):
    """Each file's group, by its name."""
    scan = prepare(folder).scan
    return {
        entry.file.name: scan.near_duplicates.get(entry.digest, entry.digest)
        for entry in scan.entries
    }


def photos_grouped(folder):
    """The share of a set's own photos that join another."""
    return len(prepare(folder).scan.near_duplicates) / len(list(folder.glob("train/*/*")))


def copies_found(folder, photos, rng):
    copies = {}
    for path in photos:
        image = Image.open(path).convert("RGB")
        scale = rng.uniform(0.3, 1.2)
        image = image.resize([round(scale * side) for side in image.size], rng.choice(FILTERS))
        jpeg = io.BytesIO()
        image.save(jpeg, "JPEG", quality=int(rng.integers(30, 91)))
        copies[f"{path.relative_to(folder)}.jpg"] = jpeg.getvalue()
    groups = groups_in(write(folder, copies))
    return np.mean([groups[name] == groups[name.removesuffix(".jpg")] for name in copies])


def bursts_found(folder, photos, rng):
    """The share of bursts whose frames all form one group."""
    bursts = []
    for path in photos:
        pixels = np.asarray(Image.open(path).convert("RGB"))
        names = [f"{path.parent.name}/{path.stem}-{frame}.jpg" for frame in range(FRAMES)]
        write(folder, {name: shot(pixels, rng) for name in names})
        bursts.append(names)
    groups = groups_in(folder)
    return np.mean([len({groups[name] for name in names}) == 1 for names in bursts])


def search_seconds(folder):
    """CPU seconds on a tenth of CIFAR-10, and on all of it."""
    scan = prepare(write(folder, read_archive_files(CIFAR)), image_size=32).scan
    packs, rows = scan.pixels.locate([entry.digest for entry in scan.entries])
    rows["label"] = [scan.classes.index(entry.label) for entry in scan.entries]
    for some in (rows[::10], rows):
        start = time.process_time()
        find_near_duplicates(PackedImages(packs, some, scan.preprocessing), np.full(len(some), 32))
        yield time.process_time() - start


def main():
    checks = []
    with photo_suite(None) as suite:
        for name in SETS:
            rng = np.random.default_rng(1)
            photos = rng.choice(sorted((suite / name).glob("train/*/*")), PLANTED, replace=False)
            grouped = photos_grouped(suite / name)
            bursts = bursts_found(suite / f"{name}-bursts", photos, rng)
            copies = copies_found(suite / name, photos, rng)
            checks += [
                (f"{name}: {copies:.1%} of copies", copies >= 0.95),
                (f"{name}: {bursts:.1%} of bursts", bursts >= 0.95),
                (f"{name}: {grouped:.1%} of its own photos are grouped", grouped < 0.02),
            ]
        tenth, whole = search_seconds(suite / "cifar")
    growth = f"6,000 and 60,000 images: {tenth:.1f} and {whole:.1f} CPU seconds (12x)"
    check_targets(*checks, (growth, whole <= 12 * tenth))


if __name__ == "__main__":
    main()

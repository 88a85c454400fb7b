"""How often the images of a rare class are `unknown`, without and with the centres of classes.

python -m benchmarks.rare_classes [--home FOLDER] [--images COUNT] [--only probes|network]

Only training images are used. A probe's rare class is one of its own set, cut down, or one that is
taken from another set. The network learns five common and five rare classes of Fashion-MNIST.
"""

import gzip
import io
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.photo_features import SETS, parser, photo_suite, prepare_labelled, sample_of
from benchmarks.rig import check_targets, scratch_site
from pixkiln.model_zoo.card import read_card
from pixkiln.model_zoo.images.decoder import read_pixels
from pixkiln.model_zoo.model.engine import Engine
from pixkiln.model_zoo.model.reference import cosine_similarities, mean_of_nearest, read_reference
from pixkiln.tasks.data import prepared
from pixkiln.tasks.data.manifest import SPLITS
from pixkiln.tasks.evaluation.held_out import Embeddings, reference_size
from pixkiln.tasks.evaluation.unknown import fit_unknown
from pixkiln.tasks.review.findings import backbone_features
from tests.support.images import write

PHOTO_SETS = (*SETS, "grocery")
SIZES = (1, 2, 3, 5, 10)
CLASSES_PER_SET = 4
RARE = -1
FASHION = Path("/usr/share/datasets/fashion-mnist")
FASHION_IMAGES = {0: 400, 2: 400, 4: 400, 7: 400, 9: 400, 6: 1, 1: 2, 5: 3, 8: 5, 3: 10}
NEW_IMAGES = 200


def embed(folder, count):
    with tempfile.TemporaryDirectory() as scratch:
        images = prepare_labelled(sample_of(folder, count), Path(scratch, "labels.csv"))
        pixels = prepared.split_images(images.data, *SPLITS)
        digests = prepared.split_digests(images.data, *SPLITS)
        plan = images.plan(gpu=False)
        features, width = backbone_features(plan, "cpu", pixels, digests, Path(scratch))
        vectors = features.take(np.arange(len(digests)))[:, :width].float().numpy()
    groups = prepared.split_groups(images.data, *SPLITS)
    return Embeddings(vectors, groups, pixels.labels.astype(np.int64))


def take(embeddings, chosen):
    return Embeddings(*(array[chosen] for array in embeddings))


def unknown_shares(reference, images, threshold, *queries):
    """A row without the centres, which follow the reference's `images`, and one with them."""

    def share(vectors, rows):
        similarity = mean_of_nearest(cosine_similarities(torch.from_numpy(vectors), rows.float()))
        return float((similarity < threshold).float().mean())

    return [[share(each, rows) for each in queries] for rows in (reference[:images], reference)]


def probe_shares(common, rare, size, unrelated, rng):
    """A quarter of the common classes' groups, and all but `size` of the rare images, are new."""
    is_new = (rng.random(common.groups.max() + 1) < 0.25)[common.groups]
    given = take(rare, rng.permutation(len(rare.groups))[:size])
    as_rare = Embeddings(given.vectors, -1 - given.groups, np.full(size, RARE))
    training = Embeddings(*map(np.concatenate, zip(take(common, ~is_new), as_rare, strict=True)))
    count = len(training.groups)
    reference, threshold = fit_unknown(training, None, count)
    new = rare.vectors[~np.isin(rare.groups, given.groups)]
    return unknown_shares(reference, count, threshold, new, common.vectors[is_new], unrelated)


def probe_rows(suite, count):
    sets = {name: embed(suite / name, count) for name in PHOTO_SETS}
    largest = {
        name: np.argsort(-np.bincount(each.classes))[:CLASSES_PER_SET]
        for name, each in sets.items()
    }
    rng = np.random.default_rng(1)
    shares = defaultdict(list)
    for name, own in sets.items():
        cases = [(name, label) for label in largest[name]]
        cases += [(other, rng.choice(largest[other])) for other in sets if other != name]
        for source, label in cases:
            rare = take(sets[source], sets[source].classes == label)
            common = take(own, own.classes != label) if source == name else own
            unrelated = [sets[other].vectors[::5] for other in sets if other not in (name, source)]
            for size in SIZES:
                found = probe_shares(common, rare, size, np.concatenate(unrelated), rng)
                kind = "of its own set" if source == name else "of another set"
                for row in (f"probe, {size} image(s)", f"probe, {name}", f"probe, {kind}", "probe"):
                    shares[row].append(found)
    return {row: np.mean(shares[row], axis=0) for row in sorted(shares, reverse=True)}


def fashion_files(label, start, count):
    def read(name, header):
        return np.frombuffer(gzip.decompress((FASHION / name).read_bytes()), "u1", offset=header)

    images = read("train-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
    for pixels in images[read("train-labels-idx1-ubyte.gz", 8) == label][start : start + count]:
        png = io.BytesIO()
        Image.fromarray(pixels).save(png, "PNG")
        yield png.getvalue()


def network_rows(suite):
    training, new = {}, {}
    for label, count in FASHION_IMAGES.items():
        files = list(fashion_files(label, 1000, NEW_IMAGES + count))
        new[label] = files[:NEW_IMAGES]
        training |= {f"c{label}/{i}.png": file for i, file in enumerate(files[NEW_IMAGES:])}
    rare = [file for label in new if FASHION_IMAGES[label] in SIZES for file in new[label]]
    common = [file for label in new if FASHION_IMAGES[label] not in SIZES for file in new[label]]
    unrelated = sorted(suite.glob("*/train/*/*"))[::10]
    with scratch_site() as site:
        dataset, output = write(site.folder / "uneven", training), site.folder / "trained"
        flags = ["--recipe", "sprint", "--epochs", 6, "--output", output]
        site.json("train", "--dataset", dataset, *flags)
        card, engine = read_card(output / "model"), Engine(output / "model")
        reference = read_reference(output / "model", card.calibration.reference_sha256)
    queries = [
        engine.logits_and_embeddings(np.stack([read_pixels(f, card.preprocessing) for f in files]))
        for files in (rare, common, unrelated)
    ]
    threshold = card.calibration.unknown_threshold
    vectors = [embeddings for _, embeddings in queries]
    return {"network": unknown_shares(reference, reference_size(card), threshold, *vectors)}


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--only", choices=("probes", "network"))
    arguments = arguments.parse_args()
    rows = {}
    with photo_suite(arguments.home, PHOTO_SETS) as suite:
        if arguments.only != "network":
            rows |= probe_rows(suite, arguments.images)
        if arguments.only != "probes":
            rows |= network_rows(suite)
    print(f"{'Unknown, without and with':<26}{'rare':>16}{'common':>16}{'unrelated':>16}")
    for row, shares in rows.items():
        print(f"{row:<26}" + "".join(f"{a:>9.1%}{b:>7.1%}" for a, b in zip(*shares, strict=True)))
    checks = []
    for row in sorted(rows.keys() & {"probe", "network"}):
        (_, _, before), (rare, _, after) = rows[row]
        checks += [
            (f"{row}: {rare:.1%} of a rare class is unknown (at most 5%)", rare <= 0.05),
            (
                f"{row}: {after:.1%} of unrelated images, against {before:.1%}",
                after > before - 0.01,
            ),
        ]
    check_targets(*checks)


if __name__ == "__main__":
    main()

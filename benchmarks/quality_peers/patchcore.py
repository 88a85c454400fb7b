"""anomalib's PatchCore: all training images count as good, and each test image gets a `score`.

It has no time limit, because it must see each image once. anomalib's defaults, 256 px and a coreset
of 10%, are meant for a GPU. These are 224 px and 1%, as in PatchCore-1% (arXiv 2106.08265).
"""

import numpy as np
import torch
from anomalib.data.utils import read_image
from anomalib.models import Patchcore
from anomalib.models.components import SparseRandomProjection

from benchmarks.quality_peers import (
    argument_parser,
    training_images,
    unlabelled_images,
    write_predictions,
)

NETWORK = "wide_resnet50_2.racm_in1k"
BATCH_SIZE = 4
SHORTLIST = 2048


def coreset(patches, share):
    """The patches that anomalib's `KCenterGreedy` picks: always the farthest from those before.

    anomalib passes over all patches for each pick, which takes a quarter of an hour for 400 images.
    Distances only shrink, so the next picks lie among the farthest patches, for as long as one of
    those is ahead of all the others. One pass then serves many picks.
    """
    points = SparseRandomProjection(eps=0.9).fit(patches).transform(patches)
    count = int(len(points) * share)
    norms = points.square().sum(1)
    distances = torch.full_like(norms, torch.inf)
    picks, counted = [int(torch.randint(len(points), (1,)))], 0
    while len(picks) < count:
        for new in torch.tensor(picks[counted:]).split(64):
            to_new = torch.addmm(norms[new], points, points[new].T, alpha=-2).amin(1) + norms
            distances = distances.minimum(to_new)
        counted = len(picks)
        farthest, indices = distances.topk(min(SHORTLIST, len(points)))
        shortlist, others = points[indices], farthest[-1]
        while len(picks) < count and farthest.max() >= others:
            best = farthest.argmax()
            picks.append(int(indices[best]))
            farthest = farthest.minimum((shortlist - shortlist[best]).square().sum(1))
    return patches[picks]


@torch.inference_mode()
def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--coreset", type=float, default=0.01)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    np.random.seed(0)  # For the random projection.
    # Without anomalib's Engine, which needs defects to validate on, and clips the scores.
    model = Patchcore(NETWORK).model.to(memory_format=torch.channels_last)
    model.anomaly_map_generator.blur = torch.nn.Identity()  # The scores do not depend on the map.
    prepare = Patchcore.configure_pre_processor((arguments.size, arguments.size)).transform

    def batches(paths):
        for start in range(0, len(paths), BATCH_SIZE):
            batch = paths[start : start + BATCH_SIZE]
            images = torch.stack([prepare(read_image(path, as_tensor=True)) for path in batch])
            yield images.contiguous(memory_format=torch.channels_last)

    model.train()
    patches = torch.cat([model(images) for images in batches(training_images(arguments.folder))])
    model.embedding_store.clear()
    model.memory_bank = coreset(patches, arguments.coreset)
    del patches
    model.eval()
    test = unlabelled_images(arguments.folder)
    scores = torch.cat([model(images).pred_score for images in batches(test)])
    method = f"PatchCore, {NETWORK} at {arguments.size} px, {arguments.coreset:.0%} coreset"
    write_predictions(arguments.folder, method, [{"score": score} for score in scores.tolist()])


if __name__ == "__main__":
    main()

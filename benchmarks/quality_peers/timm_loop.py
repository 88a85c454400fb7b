"""A timm fine-tuning loop that chooses its learning rate and image size on validation images.

Short trials of equal steps take about a third of the CPU time: three learning rates at one size,
then the best of them at a larger size. The trial with the lowest validation loss goes on, with the
validation images added, on a schedule that ends when just enough time is left to predict.
"""

import copy
import itertools
import statistics
from dataclasses import dataclass
from time import process_time

import timm
import timm.optim
import torch
from PIL import Image
from torch.nn.functional import cross_entropy
from torchvision import transforms

from benchmarks.quality_peers import (
    argument_parser,
    likeliest,
    training_images,
    unlabelled_images,
    warmup_cosine,
    write_predictions,
)

# The network and the two sizes to try, from a typical shorter side of the images on. At 224 px, a
# ResNet-18 would get through only two or three epochs of 700 images in five minutes.
CANDIDATES = {
    0: ("resnet18.a1_in1k", (64, 128)),
    128: ("mobilenetv3_large_100.ra_in1k", (128, 224)),
    448: ("mobilenetv3_large_100.ra_in1k", (224, 448)),
}
LEARNING_RATES = (3e-4, 1e-3, 3e-3)
HEAD_LR_FACTOR = 5
BATCH_SIZE = 16
SEARCH_SHARE = 0.3
EXIT_SECONDS = 1
AUGMENT = transforms.Compose(
    [
        transforms.RandomHorizontalFlip(),
        transforms.RandomAffine(
            10, (0.06, 0.06), (0.95, 1.2), interpolation=Image.Resampling.BILINEAR, fill=128
        ),
        transforms.ColorJitter(0.1, 0.1),
    ]
)


@dataclass
class Trial:
    network: torch.nn.Module
    size: int
    lr: float
    steps: int
    loss: float
    seconds_per_prediction: float


def load(paths, size):
    return [Image.open(path).convert("RGB").resize((size, size)) for path in paths]


def as_batch(network, images):
    config = network.pretrained_cfg
    pixels = torch.stack([transforms.functional.to_tensor(image) for image in images])
    pixels = transforms.functional.normalize(pixels, config["mean"], config["std"])
    return pixels.contiguous(memory_format=torch.channels_last)


def by_steps(count):
    return ((step + 0.5) / count for step in range(count))


def by_cpu_time(deadline):
    start = process_time()
    yield 0
    while (now := process_time()) < deadline:
        yield (now - start) / (deadline - start)


def fit(network, images, labels, lr, progress):
    """Take a step for each share of the run that `progress` yields. Return how many there were."""
    torch.manual_seed(0)
    groups = timm.optim.param_groups_weight_decay(network, weight_decay=0.05)
    head = set(network.get_classifier().parameters())
    groups = [
        group | {"params": [p for p in group["params"] if (p in head) == is_head], "peak": peak}
        for group in groups
        for is_head, peak in ((False, lr), (True, lr * HEAD_LR_FACTOR))
    ]
    optimizer = torch.optim.AdamW(groups, fused=True)
    order = (index for _ in itertools.count() for index in torch.randperm(len(images)).tolist())
    network.train()
    steps = 0
    for share in progress:
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * warmup_cosine(share)
        batch = list(itertools.islice(order, BATCH_SIZE))
        logits = network(as_batch(network, [AUGMENT(images[index]) for index in batch]))
        cross_entropy(logits, labels[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
        steps += 1
    return steps


@torch.no_grad()
def predict(network, images):
    network.eval()
    batches = (images[start : start + BATCH_SIZE] for start in range(0, len(images), BATCH_SIZE))
    return torch.cat([network(as_batch(network, batch)) for batch in batches])


def search(pretrained, images_by_size, labels, seconds):
    shuffled = torch.randperm(len(labels))
    by_class = shuffled[labels[shuffled].argsort(stable=True)].tolist()
    validation = by_class[::5]
    train = sorted(set(by_class) - set(validation))

    def trial(size, lr, progress):
        network, images = copy.deepcopy(pretrained), images_by_size[size]
        steps = fit(network, [images[index] for index in train], labels[train], lr, progress)
        start = process_time()
        logits = predict(network, [images[index] for index in validation])
        pace = (process_time() - start) / len(validation)
        loss = float(cross_entropy(logits, labels[validation]))
        accuracy = (logits.argmax(1) == labels[validation]).float().mean()
        print(f"{size} px, lr {lr}, {steps} steps: validation loss {loss:.3f}, {accuracy:.1%}")
        return Trial(network, size, lr, steps, loss, pace)

    small, large = images_by_size
    seconds_per_trial = seconds / (len(LEARNING_RATES) + (large / small) ** 2)
    first = trial(small, LEARNING_RATES[0], by_cpu_time(process_time() + seconds_per_trial))
    trials = [first, *(trial(small, lr, by_steps(first.steps)) for lr in LEARNING_RATES[1:])]
    best = min(trials, key=lambda trial: trial.loss)
    return min(best, trial(large, best.lr, by_steps(first.steps)), key=lambda trial: trial.loss)


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--cpu-seconds", type=float, required=True)
    parser.add_argument("--network", help="any of timm's that takes images of several sizes")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    paths = training_images(arguments.folder)
    classes = sorted({path.parent.name for path in paths})
    labels = torch.tensor([classes.index(path.parent.name) for path in paths])
    side = statistics.median(min(Image.open(path).size) for path in paths)
    name, sizes = CANDIDATES[max(least for least in CANDIDATES if least <= side)]
    name = arguments.network or name
    pretrained = timm.create_model(name, pretrained=True, num_classes=len(classes))
    pretrained.to(memory_format=torch.channels_last)
    torch.nn.init.zeros_(pretrained.get_classifier().weight)  # A random head damages the features.
    images = {size: load(paths, size) for size in sizes}

    seconds = SEARCH_SHARE * (arguments.cpu_seconds - process_time())
    best = search(pretrained, images, labels, seconds)
    test = load(unlabelled_images(arguments.folder), best.size)
    views = [test, [image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for image in test]]
    reserve = len(views) * len(test) * best.seconds_per_prediction + EXIT_SECONDS
    progress = by_cpu_time(arguments.cpu_seconds - reserve)
    steps = fit(best.network, images[best.size], labels, best.lr, progress)

    probabilities = sum(predict(best.network, view).softmax(1) for view in views) / len(views)
    epochs = (best.steps + steps) * BATCH_SIZE / len(paths)
    method = f"{name} at {best.size} px, lr {best.lr}, {epochs:.1f} epochs"
    write_predictions(arguments.folder, method, likeliest(classes, probabilities))


if __name__ == "__main__":
    main()

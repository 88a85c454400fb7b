"""timm's networks on a GPU, with the speed-ups of its scripts: mixed precision and channels-last.

Each function returns its seconds. They start from decoded pixels and do not augment them, which
favours the peers. As pixkiln's do, the times of training include building the network.
"""

import timm
import timm.optim
import torch
from torch.nn.functional import cross_entropy

from benchmarks.parts import clock

PREDICTION_BATCH_SIZE = 256
HEAD_STEPS = 100


def build(name, pixels, classes):
    size = {"img_size": pixels.shape[1]} if name.startswith("vit") else {}
    network = timm.create_model(name, num_classes=classes, **size)
    return network.to("cuda", memory_format=torch.channels_last)


def batches(pixels, batch_size):
    for batch in torch.from_numpy(pixels).split(batch_size):
        on_gpu = batch.pin_memory().to("cuda", non_blocking=True)
        yield on_gpu.permute(0, 3, 1, 2) / 127.5 - 1


@torch.no_grad()
def outputs(network, pixels):
    network.eval()
    with torch.autocast("cuda", torch.float16):
        return torch.cat([network(batch) for batch in batches(pixels, PREDICTION_BATCH_SIZE)])


def predict(name, pixels):
    network = build(name, pixels, 10)
    for _ in range(2):  # The first pass is a warm-up.
        start = clock()
        outputs(network, pixels).softmax(1).cpu()
    return clock() - start


def probe(name, pixels, labels):
    """One logistic regression, with no cross-validation."""
    start = clock()
    features = outputs(build(name, pixels, 0), pixels).float()
    targets = torch.from_numpy(labels).to("cuda")
    head = torch.nn.Linear(features.shape[1], int(labels.max()) + 1, device="cuda")
    optimizer = torch.optim.AdamW(head.parameters())
    for _ in range(HEAD_STEPS):
        optimizer.zero_grad()
        cross_entropy(head(features), targets).backward()
        optimizer.step()
    return clock() - start


def fine_tune(name, pixels, labels, epochs, batch_size):
    start = clock()
    network = build(name, pixels, int(labels.max()) + 1)
    optimizer = timm.optim.create_optimizer_v2(network, "adamw", lr=1e-4)
    scaler = torch.amp.GradScaler("cuda")
    label_batches = torch.from_numpy(labels).to("cuda").split(batch_size)
    for _ in range(epochs):
        for images, targets in zip(batches(pixels, batch_size), label_batches, strict=True):
            with torch.autocast("cuda", torch.float16):
                loss = cross_entropy(network(images), targets)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    return clock() - start

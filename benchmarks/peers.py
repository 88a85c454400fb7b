"""The baselines, written as a typical user of PyTorch or Lightning would write them.

`python -m benchmarks.peers FUNCTION ARGUMENTS` calls one in a process of its own, and prints its
result as JSON. The times that the functions return do not include imports.
"""

import json
import logging
import sys
import time

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets, models, transforms

TUTORIAL_ACCURACY = 0.7119
MAX_EPOCHS = 30
WARM_UP_STEPS = 8
BATCH_SIZE = 128
LEARNING_RATE = 1e-3
CIFAR_SIZE = 32
TO_NORMALISED_TENSOR = [transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.5] * 3)]


def tutorial_network():
    return nn.Sequential(
        nn.Conv2d(3, 32, 3, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 3, padding=1),
        nn.BatchNorm2d(64),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(4096, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )


class InMemoryDataset(Dataset):
    """One split of CIFAR-10, held in an array as torchvision's own `CIFAR10` class holds it."""

    def __init__(self, path, split, augmentations=()):
        with np.load(path) as arrays:
            self.pixels = arrays[split]
            self.labels = arrays[f"{split}_labels"].tolist()
        self.transform = transforms.Compose([*augmentations, *TO_NORMALISED_TENSOR])

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


def cifar_train_loader(path):
    torch.manual_seed(0)
    augmentations = [
        transforms.RandomHorizontalFlip(),
        transforms.RandomCrop(CIFAR_SIZE, padding=4),
    ]
    dataset = InMemoryDataset(path, "train", augmentations)
    return DataLoader(dataset, BATCH_SIZE, shuffle=True, num_workers=2)


def train_epoch(network, optimizer, loader):
    """Train for one epoch, and yield the time at the end of each step."""
    network.train()
    for images, labels in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(network(images), labels)
        loss.backward()
        optimizer.step()
        yield time.perf_counter()


@torch.no_grad()
def accuracy_of(network, loader):
    network.eval()
    correct = 0
    for images, labels in loader:
        correct += (network(images).argmax(1) == labels).sum().item()
    return correct / len(loader.dataset)


def time_to_accuracy(path):
    """Seconds of training to reach the tutorial's accuracy. Scoring each epoch is not counted."""
    train_loader = cifar_train_loader(path)
    test_loader = DataLoader(InMemoryDataset(path, "test"), BATCH_SIZE, num_workers=2)
    network = tutorial_network()
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=10, gamma=0.5)

    seconds = 0.0
    for epoch in range(1, MAX_EPOCHS + 1):
        start = time.perf_counter()
        step_times = list(train_epoch(network, optimizer, train_loader))
        seconds += step_times[-1] - start
        scheduler.step()
        accuracy = accuracy_of(network, test_loader)
        print(f"  tutorial, epoch {epoch}: {accuracy:.2%} at {seconds:.0f} s", file=sys.stderr)
        if accuracy >= TUTORIAL_ACCURACY:
            return seconds
    raise SystemExit("The tutorial's loop never reached the target.")


def seconds_per_thousand(step_times):
    """Seconds for 1,000 images, leaving out the warm-up steps."""
    timed = step_times[WARM_UP_STEPS:]
    images = BATCH_SIZE * (len(timed) - 1)
    return 1000 * (timed[-1] - timed[0]) / images


def plain_steps(path, steps):
    """Seconds for 1,000 images in the tutorial's own training loop."""
    loader = cifar_train_loader(path)
    network = tutorial_network()
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE)
    epoch = train_epoch(network, optimizer, loader)
    step_times = [next(epoch) for _ in range(int(steps))]
    return seconds_per_thousand(step_times)


def lightning_steps(path, steps):
    """Seconds for 1,000 images in Lightning, with its logging and checkpoints switched off."""
    import lightning  # Slow to import, and `one_image` is timed with its imports.

    logging.disable(logging.INFO)
    loader = cifar_train_loader(path)
    step_times = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = tutorial_network()

        def training_step(self, batch):
            images, labels = batch
            return nn.functional.cross_entropy(self.network(images), labels)

        def on_train_batch_end(self, *_):
            step_times.append(time.perf_counter())

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), LEARNING_RATE)

    trainer = lightning.Trainer(max_steps=int(steps), accelerator="cpu", barebones=True)
    trainer.fit(Module(), loader)
    return seconds_per_thousand(step_times)


def photo_epoch(folder):
    """Seconds to load the second epoch, with the worker processes kept from the first."""
    augmentations = [transforms.RandomResizedCrop(224, (0.5, 1)), transforms.RandomHorizontalFlip()]
    transform = transforms.Compose([*augmentations, *TO_NORMALISED_TENSOR])
    dataset = datasets.ImageFolder(folder, transform)
    loader = DataLoader(dataset, 16, shuffle=True, num_workers=2, persistent_workers=True)
    for _ in range(2):
        start = time.perf_counter()
        loaded = sum(len(images) for images, _ in loader)
        assert loaded == len(dataset)
    return time.perf_counter() - start


def load_weights(network, path):
    """Match tensors by their order, because pixkiln's network gives its layers other names."""
    tensors = torch.load(path).values()
    network.load_state_dict(dict(zip(network.state_dict(), tensors, strict=True)))
    network.eval()


def inference_transform(size):
    return transforms.Compose([transforms.Resize((size, size)), *TO_NORMALISED_TENSOR])


def predict(folder, weights, size, workers):
    """Seconds to load a model and label a folder: CIFAR files, or else photos with ResNet-18."""
    start = time.perf_counter()
    size = int(size)
    if size == CIFAR_SIZE:
        network = tutorial_network()
        batch_size = 128
    else:
        network = models.resnet18(num_classes=10)
        batch_size = 16
    load_weights(network, weights)

    dataset = datasets.ImageFolder(folder, inference_transform(size))
    loader = DataLoader(dataset, batch_size, num_workers=int(workers))
    with torch.no_grad():
        probabilities = torch.cat([network(images).softmax(1) for images, _ in loader])
    assert len(probabilities) == len(dataset)
    return time.perf_counter() - start


def one_image(path, weights):
    """Label one image, like the tutorial's inference.py. The caller times the whole process."""
    network = tutorial_network()
    load_weights(network, weights)
    image = inference_transform(CIFAR_SIZE)(Image.open(path).convert("RGB"))
    with torch.no_grad():
        return network(image.unsqueeze(0)).argmax().item()


if __name__ == "__main__":
    function = globals()[sys.argv[1]]
    print(json.dumps(function(*sys.argv[2:])))

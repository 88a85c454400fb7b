"""The baselines, written as their users would. Each runs in a process of its own.

`python -m benchmarks.peers NAME ARGUMENTS` prints its seconds. No clock includes the imports.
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

TARGET, WARM_UP_STEPS, BATCH = 0.7119, 8, 128
TO_INPUT = transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.5] * 3)


def tutorial_network():
    layers = []
    for inputs, outputs in ((3, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs)]
        layers += [nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4096, 128), nn.ReLU(), nn.Linear(128, 10))


class InMemory(Dataset):
    def __init__(self, path, split, *augmentation):
        with np.load(path) as arrays:
            self.pixels, self.labels = arrays[split], arrays[f"{split}_labels"].tolist()
        self.transform = transforms.Compose([*augmentation, *TO_INPUT])

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


def cifar_loader(path):
    torch.manual_seed(0)
    jolts = transforms.RandomHorizontalFlip(), transforms.RandomCrop(32, padding=4)
    return DataLoader(InMemory(path, "train", *jolts), BATCH, shuffle=True, num_workers=2)


def steps_of(network, adam, loader):
    network.train()
    for images, labels in loader:
        adam.zero_grad()
        nn.functional.cross_entropy(network(images), labels).backward()
        adam.step()
        yield time.perf_counter()


def time_to_accuracy(path):
    """The clock runs only while it trains. It is scored, unaugmented, after each epoch."""
    train, test = cifar_loader(path), DataLoader(InMemory(path, "test"), BATCH, num_workers=2)
    adam = torch.optim.Adam((network := tutorial_network()).parameters(), 1e-3)
    halving, seconds = torch.optim.lr_scheduler.StepLR(adam, 10, 0.5), 0.0
    for epoch in range(1, 31):
        seconds += -time.perf_counter() + max(steps_of(network, adam, train))
        halving.step()
        network.eval()
        with torch.no_grad():
            accuracy = sum((network(x).argmax(1) == y).sum().item() for x, y in test) / 10_000
        print(f"  tutorial, epoch {epoch}: {accuracy:.2%} at {seconds:.0f} s", file=sys.stderr)
        if accuracy >= TARGET:
            return seconds
    raise SystemExit("The tutorial's loop never reached the target.")


def per_thousand(times):
    return 1000 * (times[-1] - times[WARM_UP_STEPS]) / (BATCH * (len(times) - 1 - WARM_UP_STEPS))


def plain_steps(path, steps):
    loader = cifar_loader(path)
    adam = torch.optim.Adam((network := tutorial_network()).parameters(), 1e-3)
    clock = steps_of(network, adam, loader)
    return per_thousand([next(clock) for _ in range(int(steps))])


def lightning_steps(path, steps):
    import lightning

    logging.disable(logging.INFO)
    loader, times = cifar_loader(path), []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = tutorial_network()

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

        def on_train_batch_end(self, *_):
            times.append(time.perf_counter())

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-3)

    lightning.Trainer(max_steps=int(steps), accelerator="cpu", barebones=True).fit(Module(), loader)
    return per_thousand(times)


def photo_epoch(folder):
    """The second epoch, with the workers kept from the first."""
    jolts = transforms.RandomResizedCrop(224, (0.5, 1)), transforms.RandomHorizontalFlip()
    images = datasets.ImageFolder(folder, transforms.Compose([*jolts, *TO_INPUT]))
    loader = DataLoader(images, 16, shuffle=True, num_workers=2, persistent_workers=True)
    for _ in range(2):
        began = time.perf_counter()
        assert sum(len(batch) for batch, _ in loader) == len(images)
    return time.perf_counter() - began


def predict(folder, weights, size, workers):
    began, size = time.perf_counter(), int(size)
    network = tutorial_network() if size == 32 else models.resnet18(num_classes=10)
    stored = torch.load(weights).values()
    network.eval().load_state_dict(dict(zip(network.state_dict(), stored, strict=True)))
    steps = transforms.Compose([transforms.Resize((size, size)), *TO_INPUT])
    images = datasets.ImageFolder(folder, steps)
    loader = DataLoader(images, 128 if size == 32 else 16, num_workers=int(workers))
    with torch.no_grad():
        assert len(torch.cat([network(batch).softmax(1) for batch, _ in loader])) == len(images)
    return time.perf_counter() - began


def one_image(image, weights):
    """Like the tutorial's inference.py. The caller times the whole process."""
    network, stored = tutorial_network().eval(), torch.load(weights).values()
    network.load_state_dict(dict(zip(network.state_dict(), stored, strict=True)))
    steps = transforms.Compose([transforms.Resize((32, 32)), *TO_INPUT])
    with torch.no_grad():
        return network(steps(Image.open(image).convert("RGB"))[None]).argmax().item()


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))

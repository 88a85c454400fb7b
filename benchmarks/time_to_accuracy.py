"""Training time to 71.19% on CIFAR-10: the tutorial's loop against a shortened `sprint`.

The baseline's clock runs only while it trains, and it is scored on unaugmented test images after
each epoch. pixkiln's is `train_seconds`, which includes its validation and warm-up.
"""

import statistics
import time

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from benchmarks.rig import CIFAR, conclude, files_of, opened, scratch_site

TARGET, SPRINT_EPOCHS = 0.7119, 1.2


class InMemory(Dataset):
    def __init__(self, files, split, *augmentation):
        names = [name for name in files if name.startswith(split)]
        classes = sorted({name.split("/")[1] for name in names})
        self.labels = [classes.index(name.split("/")[1]) for name in names]
        self.pixels = np.stack([opened(files[name]) for name in names])
        to_input = transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.5] * 3)
        self.transform = transforms.Compose([*augmentation, *to_input])

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


def tutorial_loop():
    """Returns the seconds that it takes to reach the target."""
    torch.manual_seed(0)
    files = files_of(CIFAR)
    jolts = transforms.RandomHorizontalFlip(), transforms.RandomCrop(32, padding=4)
    train = DataLoader(InMemory(files, "train", *jolts), 128, shuffle=True, num_workers=2)
    test = DataLoader(InMemory(files, "test"), 128, num_workers=2)
    layers = []
    for inputs, outputs in ((3, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs)]
        layers += [nn.ReLU(), nn.MaxPool2d(2)]
    network = nn.Sequential(
        *layers, nn.Flatten(), nn.Linear(4096, 128), nn.ReLU(), nn.Linear(128, 10)
    )
    adam = torch.optim.Adam(network.parameters(), 1e-3)
    halving, seconds = torch.optim.lr_scheduler.StepLR(adam, 10, 0.5), 0.0
    for epoch in range(1, 31):
        began = time.perf_counter()
        network.train()
        for images, labels in train:
            adam.zero_grad()
            nn.functional.cross_entropy(network(images), labels).backward()
            adam.step()
        halving.step()
        seconds += time.perf_counter() - began
        network.eval()
        with torch.no_grad():
            accuracy = sum((network(x).argmax(1) == y).sum().item() for x, y in test) / 10_000
        print(f"tutorial loop, epoch {epoch}: {accuracy:.2%} at {seconds:.0f} s", flush=True)
        if accuracy >= TARGET:
            return seconds
    raise SystemExit("The tutorial's loop never reached the target.")


if __name__ == "__main__":
    with scratch_site() as site:
        runs = []
        for seed in range(3):
            flags = "--recipe", "sprint", "--epochs", SPRINT_EPOCHS, "--seed", seed
            runs.append(run := site.json("train", "--dataset", CIFAR, *flags))
            print(f"sprint, seed {seed}: {run['accuracy']:.2%} in {run['train_seconds']:.1f} s")
        baseline = tutorial_loop()
    seconds = statistics.median(run["train_seconds"] for run in runs)
    worst = min(run["accuracy"] for run in runs)
    conclude(
        (f"every seed passes {TARGET:.2%}: the worst has {worst:.2%}", worst >= TARGET),
        (
            f"{baseline:.0f} s / {seconds:.1f} s = {baseline / seconds:.1f}x (20x)",
            baseline >= 20 * seconds,
        ),
    )

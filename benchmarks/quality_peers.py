"""fastai's `fine_tune` and a timm loop, as their users write them, on a budget of CPU time.

    python quality_peers.py fastai|timm FOLDER CPU_SECONDS OUTPUT.csv

Both fine-tune a ResNet-18, since a larger network would not finish an epoch. The budget is spent on
training alone, and is rounded to whole epochs.
"""

import csv
import sys
import time
from pathlib import Path

import timm
import timm.data
import timm.optim
import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

NETWORK = "resnet18.a1_in1k"
BATCH_SIZE = 16
IMAGE_SIZE = 224


def epochs_that_fit(cpu_seconds, images):
    network = timm.create_model(NETWORK)
    batch = torch.randn(BATCH_SIZE, 3, IMAGE_SIZE, IMAGE_SIZE)
    for _ in range(2):  # The first step is slow.
        start = time.process_time()
        network(batch).sum().backward()
    epoch_seconds = (time.process_time() - start) / BATCH_SIZE * images
    return max(1, round(cpu_seconds / epoch_seconds))


def with_fastai(folder, cpu_seconds):
    from fastai.vision import all as fastai

    loaders = fastai.ImageDataLoaders.from_folder(
        folder / "train",
        valid_pct=0.1,
        seed=0,
        bs=BATCH_SIZE,
        item_tfms=fastai.Resize(IMAGE_SIZE, method="squish"),
        batch_tfms=fastai.aug_transforms(),
        num_workers=0,
    )
    learner = fastai.vision_learner(loaders, NETWORK, metrics=fastai.accuracy)
    epochs = epochs_that_fit(cpu_seconds, len(loaders.train_ds))
    paths = sorted(folder.glob("test/*/*"))
    with learner.no_bar():
        learner.fine_tune(max(1, epochs - 1))  # It begins with one epoch for the head alone.
        probabilities, _ = learner.get_preds(dl=loaders.test_dl(paths))
    return paths, list(loaders.vocab), probabilities


def with_timm(folder, cpu_seconds):
    train = ImageFolder(folder / "train")
    network = timm.create_model(NETWORK, pretrained=True, num_classes=len(train.classes))
    config = timm.data.resolve_model_data_config(network)
    train.transform = timm.data.create_transform(**config, is_training=True, scale=(0.5, 1))
    loader = DataLoader(train, BATCH_SIZE, shuffle=True, drop_last=True)
    epochs = epochs_that_fit(cpu_seconds, len(train))
    optimizer = timm.optim.create_optimizer_v2(network, "adamw", lr=1e-3, weight_decay=0.05)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, epochs * len(loader))
    for _ in range(epochs):
        for images, labels in loader:
            torch.nn.functional.cross_entropy(network(images), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()

    test = ImageFolder(folder / "test", timm.data.create_transform(**config))
    network.eval()
    with torch.inference_mode():
        logits = torch.cat([network(images) for images, _ in DataLoader(test, BATCH_SIZE)])
    return [path for path, _ in test.samples], train.classes, logits.softmax(1)


def main(peer, folder, cpu_seconds, output):
    torch.manual_seed(0)
    train_and_predict = {"fastai": with_fastai, "timm": with_timm}[peer]
    paths, classes, probabilities = train_and_predict(Path(folder), float(cpu_seconds))
    with Path(output).open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "confidence"])
        for path, row in zip(paths, probabilities, strict=True):
            writer.writerow([path, classes[int(row.argmax())], float(row.max())])


if __name__ == "__main__":
    main(*sys.argv[1:])

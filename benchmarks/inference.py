"""Prediction against `ImageFolder`, `DataLoader` and eager PyTorch, on the same network and files.

For folders, both clocks start after the imports and include loading the model; pixkiln's also has
its listing, its helpers' start and the CSV file. For one image, it is the whole command. Each
figure is the median of three turns, taken in alternation, and the baseline has its best number of
loader workers.
"""

import shutil
import statistics
import time
import uuid

import torch
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from benchmarks.rig import CIFAR, conclude, files_of, scratch_site
from pixkiln.model_zoo._networks import build_network
from pixkiln.model_zoo._weights import read_model
from pixkiln.tasks._cores import cores
from pixkiln.tasks._models.references import resolve_model
from tests.support.images import REAL_DATA, write
from tests.support.models import make_model
from tests.support.predictions import predict

ONE_IMAGE = """
import sys, torch
from PIL import Image
from torch import nn
from torchvision import transforms as T
layers = []
for a, b in ((3, 32), (32, 64)):
    layers += [nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2)]
net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(4096, 128), nn.ReLU(), nn.Linear(128, 10))
net.load_state_dict(dict(zip(net.state_dict(), torch.load(sys.argv[1]).values())))
steps = T.Compose([T.Resize((32, 32)), T.ToTensor(), T.Normalize([0.5] * 3, [0.5] * 3)])
with torch.no_grad():
    print(net.eval()(steps(Image.open(sys.argv[2]).convert("RGB"))[None]).argmax().item())
"""


def medians(*calls):
    def seconds(call):
        began = time.perf_counter()
        call()
        return time.perf_counter() - began

    turns = [[seconds(call) for call in calls] for _ in range(3)]
    return [statistics.median(column) for column in zip(*turns, strict=True)]


def as_in_the_tutorial(network):
    """pixkiln's SimpleCNN pools before ReLU, which is one of the savings to be measured."""
    pool, relu = torch.nn.MaxPool2d(2), torch.nn.ReLU()
    first, second = (network.conv1, network.bn1), (network.conv2, network.bn2)
    head = torch.nn.Flatten(), network.fc1, relu, network.fc2
    return torch.nn.Sequential(*first, relu, pool, *second, relu, pool, *head)


def plain_pytorch(model, folder, workers):
    card, weights = read_model(model)
    network, size = build_network(card), card.preprocessing.size
    network.load_state_dict(weights)
    network = (as_in_the_tutorial(network) if card.network == "simple_cnn" else network).eval()
    steps = transforms.Resize((size, size)), transforms.ToTensor(), transforms.Normalize(0.5, 0.5)
    images = datasets.ImageFolder(folder, transforms.Compose(steps))
    loader = DataLoader(images, 128 if size < 64 else 16, num_workers=workers)
    with torch.no_grad():
        return torch.cat([network(batch).softmax(1) for batch, _ in loader])


def on_a_folder(title, model, folder, target):
    def ours():
        return predict(resolve_model(str(model)), folder, folder.parent / f"{uuid.uuid4()}.csv")

    plain = (lambda n=workers: plain_pytorch(model, folder, n) for workers in (0, cores()))
    seconds, *others = medians(ours, *plain)
    ratio = min(others) / seconds
    return (
        f"{title}: {min(others):.1f} s / {seconds:.1f} s = {ratio:.2f}x ({target}x)",
        ratio >= target,
    )


def one_image(site, model, image):
    site.json("train", "--dataset", "digits", "--recipe", "tutorial", "--epochs", 1)
    plain, bare, registered = medians(
        lambda: site.call("python", "-c", ONE_IMAGE, model / "weights.pt", image),
        lambda: site.pixkiln("predict", image, "--weights", model / "weights.pt"),
        lambda: site.pixkiln("predict", image, "--model", "digits"),
    )
    return [
        (f"one image, {how}: {plain:.2f} s / {s:.2f} s = {plain / s:.2f}x (1x)", s <= plain)
        for how, s in (("bare weights", bare), ("from the registry", registered))
    ]


if __name__ == "__main__":
    with scratch_site() as site:
        tests = {name: data for name, data in files_of(CIFAR).items() if name.startswith("test")}
        small, large = write(site.folder, tests) / "test", site.folder / "photos"
        (large / "all").mkdir(parents=True)
        photos = [p for p in (REAL_DATA / "phone").iterdir() if p.suffix.lower() == ".jpg"]
        for n in range(256):
            shutil.copy(photos[n % len(photos)], large / f"all/{n}.jpg")
        classes = tuple("0123456789")
        simple = make_model(site.folder / "simple", classes, size=32)
        resnet = make_model(site.folder / "resnet", classes, "resnet18", size=224)
        conclude(
            on_a_folder("SimpleCNN, 10,000 CIFAR files", simple, small, 2),
            on_a_folder("ResNet-18, 256 JPEGs of 8 megapixels", resnet, large, 2.5),
            *one_image(site, simple, next(small.glob("*/*"))),
        )

"""The CIFAR-10 DDP tutorial's network. The parameter names match, so its weights file loads."""

from torch import Tensor, nn
from torch.nn import functional


class SimpleCNN(nn.Module):
    def __init__(self, classes: int, image_size: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 32, 3, padding=1)
        self.bn1 = nn.BatchNorm2d(32)
        self.conv2 = nn.Conv2d(32, 64, 3, padding=1)
        self.bn2 = nn.BatchNorm2d(64)
        self.fc1 = nn.Linear(64 * (image_size // 4) ** 2, 128)
        self.fc2 = nn.Linear(128, classes)

    def forward(self, images: Tensor) -> Tensor:
        # Max pooling before ReLU gives the same result, and leaves ReLU a quarter of the work.
        features = functional.max_pool2d(self.bn1(self.conv1(images)), 2).relu()
        features = functional.max_pool2d(self.bn2(self.conv2(features)), 2).relu()
        hidden = self.fc1(features.flatten(1)).relu()
        logits: Tensor = self.fc2(hidden)
        return logits

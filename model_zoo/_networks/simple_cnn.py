"""The network of the CIFAR-10 DDP tutorial, with its parameter names, so its file loads as is."""

from torch import Tensor, nn
from torch.nn import functional


class SimpleCNN(nn.Module):
    def __init__(self, classes: int, image_size: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32)
        self.conv2, self.bn2 = nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64)
        self.fc1 = nn.Linear(64 * (image_size // 4) ** 2, 128)
        self.fc2 = nn.Linear(128, classes)

    def forward(self, images: Tensor) -> Tensor:
        features = images
        for convolution, norm in ((self.conv1, self.bn1), (self.conv2, self.bn2)):
            # Pooling commutes with ReLU, and pooling first leaves ReLU a quarter of the work.
            features = functional.max_pool2d(norm(convolution(features)), 2).relu()
        logits: Tensor = self.fc2(self.fc1(features.flatten(1)).relu())
        return logits

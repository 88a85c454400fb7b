"""torchvision's networks. It is slow to import, so each function imports it only when called."""

from typing import Any

from torch import nn


def list_names() -> list[str]:
    """The classification networks."""
    from torchvision import models

    return list(models.list_models(module=models))


def build(name: str, num_classes: int, image_size: int, *, small_stem: bool) -> nn.Module:
    from torchvision import models

    options: dict[str, Any] = {}
    if name.startswith("vit_"):
        options = {"image_size": image_size}
    elif name.startswith("maxvit_"):
        options = {"input_size": (image_size, image_size)}
    elif name in ("googlenet", "inception_v3"):
        options = {"aux_logits": False, "init_weights": True}
    network: nn.Module = models.get_model(name, num_classes=num_classes, **options)
    if small_stem and isinstance(network, models.ResNet):
        network.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
        network.maxpool = nn.Identity()
    return network

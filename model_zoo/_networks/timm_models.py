"""timm's networks. It is optional and slow to import, so each function imports it when called."""

from importlib.util import find_spec
from typing import Any

from torch import nn


def is_installed() -> bool:
    return find_spec("timm") is not None


def has_network(name: str) -> bool:
    import timm

    return timm.is_model(name)


def list_names() -> list[str]:
    import timm

    return timm.list_models()


def build(name: str, num_classes: int, image_size: int) -> nn.Module:
    import timm

    options: dict[str, Any] = {}
    config = timm.models.get_pretrained_cfg(name)
    if config and config.fixed_input_size:
        options = {"img_size": image_size}
    return timm.create_model(name, num_classes=num_classes, **options)

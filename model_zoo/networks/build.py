"""Building a network of any family from its name, and preparing it for training or inference.

torchvision is slow to import, so each function imports it only when called.
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

from ..card import BUILT_IN_NETWORKS, TIMM_PREFIX, ModelCard
from ..errors import InputError, suggest
from . import dinov2, local, mobilenet, timm_models, whitened
from .backbones import blocks, blocks_after
from .custom import build_custom_network
from .detector import Detector

_CONVNEXT_ATTO = "convnext_atto"


class SimpleCNN(nn.Module):
    """The CIFAR-10 DDP tutorial's network. The parameter names match, so its weights file loads."""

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


def move_to(network: nn.Module, device: torch.device) -> None:
    """Put the network on the device that runs it, in the memory layout that is fastest."""
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if device.type == "cuda":
        # cuDNN's attention makes a slow plan for each batch size and each thread. Before cuDNN
        # 9.15.1, its backward pass can also crash unless 128 divides the number of tokens.
        torch.backends.cuda.enable_cudnn_sdp(False)


def fold_batch_norm(network: nn.Module) -> None:
    """Change `network`, which must be in eval mode, in place. Its predictions stay the same."""
    for module in list(network.modules()):
        if not _norms_follow_their_convolutions(module):
            continue
        children = list(module.named_children())
        for (conv_name, conv), (norm_name, norm) in pairwise(children):
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                setattr(module, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(module, norm_name, nn.Identity())


def _norms_follow_their_convolutions(module: nn.Module) -> bool:
    """Whether each batch norm is known to take the output of the child defined before it."""
    module_type = type(module)
    is_sequential = module_type.forward is nn.Sequential.forward
    is_resnet_part = module_type.__module__ == "torchvision.models.resnet"
    return is_sequential or is_resnet_part or module_type in (SimpleCNN, local.LocalNet)


def _torchvision_names() -> list[str]:
    from torchvision import models

    return list(models.list_models(module=models))


def _from_torchvision(
    name: str, num_classes: int, image_size: int, *, small_stem: bool
) -> nn.Module:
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


def _convnext_atto(num_classes: int) -> nn.Module:
    """timm's smallest ConvNeXt, from torchvision's parts, so that a node needs no timm."""
    from torchvision.models.convnext import CNBlockConfig, ConvNeXt

    stages = ((40, 80, 2), (80, 160, 2), (160, 320, 6), (320, None, 2))
    network: nn.Module = ConvNeXt(
        [CNBlockConfig(*each) for each in stages], num_classes=num_classes
    )
    return network


def full_name(name: str) -> str:
    """The name as a model stores it: a network that only timm has gets the prefix `timm/`."""
    known_names = [*BUILT_IN_NETWORKS, *dinov2.WIDTHS, local.NAME, mobilenet.NAME, _CONVNEXT_ATTO]
    if name in known_names:
        return name
    if not name.startswith(TIMM_PREFIX):
        known_names += _torchvision_names()
        if name in known_names:
            return name
    if not timm_models.is_installed():
        raise InputError(
            f'There is no network "{name}".{suggest(name, known_names)} '
            "For timm's networks, install timm."
        )
    timm_name = name.removeprefix(TIMM_PREFIX)
    if timm_models.has_network(timm_name):
        timm_models.check_tag(timm_name)
        return TIMM_PREFIX + timm_name
    hint = suggest(name, known_names) or suggest(timm_name, timm_models.list_names())
    raise InputError(f'There is no network "{name}".{hint}')


def build_network(card: ModelCard) -> nn.Module:
    """The network that `card` describes, with newly initialized weights."""
    name = card.network
    num_classes = len(card.classes)
    image_size = card.preprocessing.size
    if card.code:
        network = build_custom_network(card)
        if not isinstance(network, nn.Module):
            raise InputError(f'build() of the network "{name}" must return an nn.Module.')
        return network
    if name == "simple_cnn":
        return SimpleCNN(num_classes, image_size)
    if name == "sprint_net":
        return whitened.sprint_net(num_classes)
    if name == "speedrun_net":
        return whitened.speedrun_net(num_classes)
    if card.bank_size and name in dinov2.WIDTHS:
        return Detector(name, image_size, card.bank_size)
    if name in dinov2.WIDTHS:
        return dinov2.Dinov2(name, num_classes, image_size)
    if name == local.NAME:
        return local.LocalNet(num_classes, image_size)
    if name == mobilenet.NAME:
        return mobilenet.PooledMobileNet(num_classes)
    if name == _CONVNEXT_ATTO:
        return _convnext_atto(num_classes)
    if name.startswith(TIMM_PREFIX):
        return timm_models.build(name.removeprefix(TIMM_PREFIX), num_classes, image_size)
    return _from_torchvision(name, num_classes, image_size, small_stem=card.small_stem)


def adapt_weights(weights: Mapping[str, Tensor], network: nn.Module) -> Mapping[str, Tensor]:
    """Rename and resample weights that were published in another layout, or for another size."""
    if isinstance(network, dinov2.Dinov2):
        return dinov2.adapt_weights(weights, network)
    return timm_models.adapt_weights(weights, network)


def freeze_blocks(network: nn.Module, name: str, count: int) -> None:
    """Freeze the first blocks, and the layers before them. The head is always trained."""
    depth = len(blocks(network, name))
    if not (count and depth):
        return
    for parameter_name, after in blocks_after(network, name).items():
        if after >= depth - count:
            network.get_parameter(parameter_name).requires_grad = False
    for head in all_head_names(network):
        network.get_submodule(head).requires_grad_()


def head_name(network: nn.Module) -> str:
    """The name of the head, which is the layer that gives one output per class."""
    if isinstance(network, local.LocalNet):  # Its head has layers of its own.
        return "head"
    names = [
        name for name, layer in network.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)
    ]
    if not names:
        raise InputError("A network must end in an nn.Linear or an nn.Conv2d.")
    return str(names[-1])


def all_head_names(network: nn.Module) -> list[str]:
    """Like `head_name`, but a distilled network of timm has two heads, and averages them."""
    layers = dict(network.named_modules())
    names = [
        name
        for name in timm_models.classifier_names(network)
        if isinstance(layers.get(name), nn.Linear | nn.Conv2d)
    ]
    return names or [head_name(network)]


def image_size_hint(card: ModelCard) -> str:
    """A sentence to append to an error that the image size may have caused. It may be empty."""
    if card.code or not card.network.startswith(TIMM_PREFIX):
        return ""
    return timm_models.fixed_size_hint(card.network.removeprefix(TIMM_PREFIX))

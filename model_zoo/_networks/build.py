"""From a network's name to the network."""

from importlib.util import find_spec
from typing import Any

from torch import nn

from .._card import BUILT_IN_NETWORKS, TIMM_PREFIX, ModelCard
from .._errors import InputError, suggest
from .custom import build_site_network
from .simple_cnn import SimpleCNN
from .whitened import WhitenedNet


def full_name(name: str) -> str:
    """The name as a model stores it: a network that only timm has gets the prefix `timm/`."""
    if name in BUILT_IN_NETWORKS:
        return name
    known = list(BUILT_IN_NETWORKS)
    if not name.startswith(TIMM_PREFIX):
        from torchvision import models

        known += models.list_models(module=models)
        if name in known:
            return name
    if find_spec("timm") is None:
        raise InputError(
            f'There is no network "{name}".{suggest(name, known)} '
            "For timm's networks, install timm."
        )
    import timm

    bare = name.removeprefix(TIMM_PREFIX)
    if timm.is_model(bare):
        return TIMM_PREFIX + bare
    hint = suggest(name, known) or suggest(bare, timm.list_models())
    raise InputError(f'There is no network "{name}".{hint}')


def build_network(card: ModelCard) -> nn.Module:
    """The network that `card` describes, with new weights."""
    classes, size = len(card.classes), card.preprocessing.size
    if card.code:
        if not isinstance(network := build_site_network(card), nn.Module):
            raise InputError(f'build() of the network "{card.network}" must return an nn.Module.')
        return network
    if card.network == "simple_cnn":
        return SimpleCNN(classes, size)
    if card.network == "sprint_net":
        return WhitenedNet(classes, widths=(32, 96), stride=2, floor=1e-2)
    if card.network == "speedrun_net":
        return WhitenedNet(classes, widths=(64, 256, 256), stride=1, floor=5e-4)
    if card.network.startswith(TIMM_PREFIX):
        return _from_timm(card.network.removeprefix(TIMM_PREFIX), classes, size)
    return _from_torchvision(card.network, classes, size, card.small_stem)


def head_name(network: nn.Module) -> str:
    """The name of the layer that gives one output per class."""
    layers = [n for n, m in network.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    if not layers:
        raise InputError("A network must end in an nn.Linear or an nn.Conv2d.")
    return str(layers[-1])


def _from_torchvision(name: str, classes: int, size: int, small_stem: bool) -> nn.Module:
    from torchvision import models

    options: dict[str, Any] = {}
    if name.startswith("vit_"):
        options = {"image_size": size}
    elif name.startswith("maxvit_"):
        options = {"input_size": (size, size)}
    elif name in ("googlenet", "inception_v3"):
        options = {"aux_logits": False, "init_weights": True}
    network: nn.Module = models.get_model(name, num_classes=classes, **options)
    if small_stem and isinstance(network, models.ResNet):
        network.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
        network.maxpool = nn.Identity()
    return network


def _from_timm(name: str, classes: int, size: int) -> nn.Module:
    import timm

    settings = timm.models.get_pretrained_cfg(name)
    options: dict[str, Any] = {"img_size": size} if settings and settings.fixed_input_size else {}
    return timm.create_model(name, num_classes=classes, **options)

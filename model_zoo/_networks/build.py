"""Building a network of any family from its name."""

from torch import nn

from .._card import BUILT_IN_NETWORKS, TIMM_PREFIX, ModelCard
from .._errors import InputError, suggest
from .._recipes import DINOV2_WIDTHS
from . import timm_models, torchvision_models, whitened
from .custom import build_custom_network
from .dinov2 import Dinov2
from .simple_cnn import SimpleCNN


def full_name(name: str) -> str:
    """The name as a model stores it: a network that only timm has gets the prefix `timm/`."""
    if name in BUILT_IN_NETWORKS or name in DINOV2_WIDTHS:
        return name
    known_names = [*BUILT_IN_NETWORKS, *DINOV2_WIDTHS]
    if not name.startswith(TIMM_PREFIX):
        known_names += torchvision_models.list_names()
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
    if name in DINOV2_WIDTHS:
        return Dinov2(name, num_classes, image_size)
    if name.startswith(TIMM_PREFIX):
        return timm_models.build(name.removeprefix(TIMM_PREFIX), num_classes, image_size)
    return torchvision_models.build(name, num_classes, image_size, small_stem=card.small_stem)


def head_name(network: nn.Module) -> str:
    """The name of the head, which is the layer that gives one output per class."""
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

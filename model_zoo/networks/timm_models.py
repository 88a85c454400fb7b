"""timm's networks. It is optional and slow to import, so each function imports it when called."""

from collections.abc import Mapping
from importlib.util import find_spec
from inspect import getmodule
from typing import Any

from torch import Tensor, nn

from ..errors import InputError, suggest


def is_installed() -> bool:
    return find_spec("timm") is not None


def has_network(name: str) -> bool:
    import timm

    return timm.is_model(name)


def list_names() -> list[str]:
    import timm

    return timm.list_models()


def check_tag(name: str) -> None:
    """A name may end in a tag that selects its pretrained weights, as in `resnet18.a1_in1k`."""
    import timm

    try:
        timm.models.get_pretrained_cfg(name)
    except RuntimeError:
        architecture, _, tag = name.partition(".")
        known_names = timm.list_models(f"{architecture}.*", pretrained=True, include_tags=True)
        tags = [known.partition(".")[2] for known in known_names]
        raise InputError(
            f'timm has no weights "{tag}" for {architecture}.{suggest(tag, tags)} '
            "Without a tag, it takes its default weights."
        ) from None


def fixed_size_hint(name: str) -> str:
    """For a network that was made for one image size, a sentence to append to an error."""
    import timm

    config = timm.models.get_pretrained_cfg(name)
    if not config or not config.fixed_input_size:
        return ""
    return f" timm made it for image_size {config.input_size[-1]}."


def classifier_names(network: nn.Module) -> list[str]:
    """The layers that timm lists as classifiers. Empty for a network that is not timm's."""
    names = getattr(network, "pretrained_cfg", {}).get("classifier") or []
    return [names] if isinstance(names, str) else list(names)


def adapt_weights(weights: Mapping[str, Tensor], network: nn.Module) -> Mapping[str, Tensor]:
    """Apply the filter that timm applies when it loads pretrained weights, if there is one.

    It resamples position embeddings to the network's image size, and renames the tensors of the
    authors' original checkpoints. It is called directly because timm's loader would pass over a
    missing tensor in silence.
    """
    adapt = getattr(getmodule(type(network)), "checkpoint_filter_fn", None)
    if adapt is None:
        return weights
    try:
        adapted: Mapping[str, Tensor] = adapt(dict(weights), network)
    except Exception:  # These are another network's weights. The caller says which do not fit.
        return weights
    return adapted


def build(name: str, num_classes: int, image_size: int) -> nn.Module:
    import timm

    options: dict[str, Any] = {}
    config = timm.models.get_pretrained_cfg(name)
    if config and config.fixed_input_size:
        options = {"img_size": image_size}
    return timm.create_model(name, num_classes=num_classes, **options)

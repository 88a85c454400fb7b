"""Pretrained weights for a network, fetched on the worker."""

import os
import re
from pathlib import Path
from typing import Any

from pixkiln.model_zoo._card import BUILT_IN_NETWORKS, TIMM_PREFIX
from pixkiln.model_zoo._errors import InputError, PixkilnError
from pixkiln.tasks._models.state_dicts import WeightsFile, read_state_dict

Normalization = tuple[tuple[float, ...], tuple[float, ...]]
"""The mean and the standard deviation of each colour channel."""

_IMAGENET: Normalization = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_MINUS_ONE_TO_ONE: Normalization = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)

_GOOGLE_VIT = "google/vit-base-patch16-224"
# The networks, other than timm's, whose weights are on the Hugging Face Hub.
_HUB_REPOSITORIES = {f"resnet{n}": f"timm/resnet{n}.a1_in1k" for n in (18, 34, 50, 101, 152)}
_HUB_REPOSITORIES["vit_b_16"] = _GOOGLE_VIT
_HUB_REPOSITORIES["dinov2_small"] = "timm/vit_small_patch14_dinov2.lvd142m"
_HUB_REPOSITORIES["dinov2_base"] = "facebook/dinov2-base"
# From the parameter names of Hugging Face's ViT to those of torchvision's.
_VIT_RENAMES = (
    (r"vit\.embeddings\.cls_token", "class_token"),
    (r"vit\.embeddings\.position_embeddings", "encoder.pos_embedding"),
    (r"vit\.embeddings\.patch_embeddings\.projection", "conv_proj"),
    (r"vit\.encoder\.layer\.(\d+)", r"encoder.layers.encoder_layer_\1"),
    (r"vit\.layernorm", "encoder.ln"),
    (r"layernorm_before", "ln_1"),
    (r"layernorm_after", "ln_2"),
    (r"attention\.output\.dense", "self_attention.out_proj"),
    (r"intermediate\.dense", "mlp.0"),
    (r"output\.dense", "mlp.3"),
)


def normalization(network: str, *, from_hub: bool) -> Normalization:
    timm_config = _timm_config(network) if network.startswith(TIMM_PREFIX) else None
    if timm_config:
        return tuple(timm_config.mean), tuple(timm_config.std)
    is_google_vit = from_hub and _HUB_REPOSITORIES.get(network) == _GOOGLE_VIT
    if network == "simple_cnn" or is_google_vit:
        return _MINUS_ONE_TO_ONE
    return _IMAGENET


def fetch_pretrained(network: str) -> WeightsFile:
    """Download the weights, and give them the network's own parameter names."""
    repository = _hub_repository(network)
    try:
        path = _download_from_hub(repository) if repository else _download_from_torchvision(network)
    except Exception as error:  # Each download client raises its own types.
        address = f"https://huggingface.co/{repository}/resolve/main/model.safetensors"
        cause = str(error).partition("\n")[0].rstrip(".")
        raise PixkilnError(
            f"Cannot fetch the weights of {network} from {repository or 'torchvision'} ({cause}). "
            f"Download {address if repository else 'them'} on another machine, and give "
            f"--model {network} --weights FILE."
        ) from None
    tensors = read_state_dict(path).tensors
    if repository == _GOOGLE_VIT:
        tensors = _convert_vit(tensors)
    elif network.startswith("densenet"):
        tensors = _convert_densenet(tensors)
    return WeightsFile(path, tensors)


def _hub_repository(network: str) -> str | None:
    """None for a network whose weights come from torchvision's own server."""
    if network in BUILT_IN_NETWORKS:
        raise InputError(f"{network} has no pretrained weights. Try model resnet18.")
    if not network.startswith(TIMM_PREFIX):
        return _HUB_REPOSITORIES.get(network)
    config = _timm_config(network)
    repository: str | None = config.hf_hub_id if config else None
    if not repository:
        raise InputError(f"timm has no pretrained weights for {network}.")
    return repository


def _timm_config(network: str) -> Any:
    import timm  # Optional, and imports torch.

    return timm.models.get_pretrained_cfg(network.removeprefix(TIMM_PREFIX))


def _download_from_hub(repository: str) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache  # Reads the variable above.

    cached = try_to_load_from_cache(repository, "model.safetensors")
    if isinstance(cached, str):
        return Path(cached)
    return Path(hf_hub_download(repository, "model.safetensors"))


def _download_from_torchvision(network: str) -> Path:
    from torch import hub
    from torchvision.models import get_model_weights

    url: str = get_model_weights(network).DEFAULT.url
    hub.load_state_dict_from_url(url, progress=False, check_hash=True, weights_only=True)
    return Path(hub.get_dir()) / "checkpoints" / url.rpartition("/")[2]


def _convert_densenet(tensors: dict[str, Any]) -> dict[str, Any]:
    """DenseNet's weights were published with dots in module names, which torch now forbids."""
    dotted = re.compile(r"(norm|conv)\.([12])\.")
    return {dotted.sub(r"\1\2.", name): tensor for name, tensor in tensors.items()}


def _convert_vit(tensors: dict[str, Any]) -> dict[str, Any]:
    import torch

    renamed = {}
    for name, tensor in tensors.items():
        for pattern, replacement in _VIT_RENAMES:
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor
    # torchvision has one fused projection for query, key and value.
    query_names = [name for name in renamed if ".query." in name]
    for name in query_names:
        parts = [renamed.pop(name.replace("query", role)) for role in ("query", "key", "value")]
        fused_name = name.replace("attention.attention.query.", "self_attention.in_proj_")
        renamed[fused_name] = torch.cat(parts)
    return renamed

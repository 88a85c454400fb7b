"""ImageNet weights for a network, fetched on the worker."""

import os
import re
from pathlib import Path
from typing import Any

from pixkiln.model_zoo._card import BUILT_IN_NETWORKS, TIMM_PREFIX
from pixkiln.model_zoo._errors import InputError, PixkilnError
from pixkiln.tasks._models.state_dicts import WeightsFile, read_state_dict

Normalization = tuple[tuple[float, ...], tuple[float, ...]]
IMAGENET: Normalization = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
HALVES: Normalization = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)

_GOOGLE_VIT = "google/vit-base-patch16-224"
# torchvision's networks whose weights lie on the Hugging Face Hub.
_HUB = {f"resnet{n}": f"timm/resnet{n}.a1_in1k" for n in (18, 34, 50, 101, 152)}
_HUB["vit_b_16"] = _GOOGLE_VIT
_VIT_NAMES = (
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
    if network.startswith(TIMM_PREFIX) and (settings := _timm_settings(network)):
        return tuple(settings.mean), tuple(settings.std)
    if network == "simple_cnn" or (from_hub and _HUB.get(network) == _GOOGLE_VIT):
        return HALVES
    return IMAGENET


def fetch_pretrained(network: str) -> WeightsFile:
    """The downloaded file, and its weights under the network's own names."""
    if network in BUILT_IN_NETWORKS:
        raise InputError(f"{network} has no pretrained weights. Try model resnet18.")
    is_timm = network.startswith(TIMM_PREFIX)
    repository = _timm_settings(network).hf_hub_id if is_timm else _HUB.get(network)
    if is_timm and not repository:
        raise InputError(f"timm has no pretrained weights for {network}.")
    try:
        path = _from_hub(repository) if repository else _from_torchvision(network)
    except Exception as error:  # Each client raises its own kinds.
        raise PixkilnError(
            f"Cannot fetch the weights of {network} from {repository or 'torchvision'} "
            f"({str(error).splitlines()[0]}). Download them elsewhere and give them as weights."
        ) from None
    weights = read_state_dict(path).tensors
    if repository == _GOOGLE_VIT:
        weights = _vit_for_torchvision(weights)
    elif network.startswith("densenet"):  # Published with dots that module names may not have.
        weights = {re.sub(r"(norm|conv)\.([12])\.", r"\1\2.", k): v for k, v in weights.items()}
    return WeightsFile(path, weights)


def _timm_settings(network: str) -> Any:
    import timm

    return timm.models.get_pretrained_cfg(network.removeprefix(TIMM_PREFIX))


def _from_hub(repository: str) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    known = try_to_load_from_cache(repository, "model.safetensors")
    return Path(
        known if isinstance(known, str) else hf_hub_download(repository, "model.safetensors")
    )


def _from_torchvision(network: str) -> Path:
    from torch import hub
    from torchvision.models import get_model_weights

    url: str = get_model_weights(network).DEFAULT.url
    hub.load_state_dict_from_url(url, progress=False, check_hash=True, weights_only=True)
    return Path(hub.get_dir()) / "checkpoints" / url.rpartition("/")[2]


def _vit_for_torchvision(weights: dict[str, Any]) -> dict[str, Any]:
    import torch

    renamed = {}
    for name, tensor in weights.items():
        for pattern, replacement in _VIT_NAMES:
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor
    for name in [name for name in renamed if ".query." in name]:
        parts = [renamed.pop(name.replace("query", role)) for role in ("query", "key", "value")]
        joined = name.replace("attention.attention.query.", "self_attention.in_proj_")
        renamed[joined] = torch.cat(parts)
    return renamed

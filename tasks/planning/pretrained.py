"""Pretrained weights for a network, fetched on the worker."""

import hashlib
import os
import re
from pathlib import Path
from typing import Any

from pixkiln.model_zoo.atomic import full_disk_error
from pixkiln.model_zoo.card import BUILT_IN_NETWORKS, TIMM_PREFIX
from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.tasks.registry.state_dicts import WeightsFile, read_state_dict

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
# The commit that is downloaded from each repository, and the SHA-256 of its weights.
_PINS = {
    "timm/resnet18.a1_in1k": (
        "491b427b45c94c7fb0e78b5474cc919aff584bbf",
        "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    ),
    "timm/resnet34.a1_in1k": (
        "0e8757122c4c09b15fb9300c0fd09b3fe89e28bf",
        "829a220f9529d2b1ffdc8719d3273463001e0daf411eaf1916865d9db62c0ed2",
    ),
    "timm/resnet50.a1_in1k": (
        "767268603ca0cb0bfe326fa87277f19c419566ef",
        "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
    ),
    _GOOGLE_VIT: (
        "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
        "1cea07110a4a47edc51420b2dda6f3b8b58e7256e8f44b4ea6aa9696162ccb5d",
    ),
    "timm/vit_small_patch14_dinov2.lvd142m": (
        "4610ca143709d58a633b6397a74412c2c3842454",
        "04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081",
    ),
    "facebook/dinov2-base": (
        "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
        "d73036b56966966d07975d696bde331762f37297e2f095de8cea0040c3aa0841",
    ),
}
_UNPINNED = ("main", None)
_HUB_FILE = "model.safetensors"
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
        if full_disk_error(error):
            raise
        revision, _ = _PINS.get(repository or "", _UNPINNED)
        address = f"https://huggingface.co/{repository}/resolve/{revision}/{_HUB_FILE}"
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

    revision, sha256 = _PINS.get(repository, _UNPINNED)
    # A download of the main branch serves too, if it has the same weights.
    for cached_revision in dict.fromkeys((revision, "main")):
        cached = try_to_load_from_cache(repository, _HUB_FILE, revision=cached_revision)
        if isinstance(cached, str) and _has_digest(Path(cached), sha256):
            return Path(cached)

    path = Path(hf_hub_download(repository, _HUB_FILE, revision=revision))
    if not _has_digest(path, sha256):  # The client has returned a damaged file from its cache.
        path = Path(hf_hub_download(repository, _HUB_FILE, revision=revision, force_download=True))
        if not _has_digest(path, sha256):
            raise PixkilnError(f"the file's SHA-256 is not {sha256}")
    return path


def _has_digest(path: Path, sha256: str | None) -> bool:
    if sha256 is None:
        return True
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == sha256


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

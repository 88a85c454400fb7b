"""Pretrained weights for a network, fetched on the worker."""

import os
from pathlib import Path
from typing import Any

from pixkiln.model_zoo.atomic import full_disk_error
from pixkiln.model_zoo.card import BUILT_IN_NETWORKS, TIMM_PREFIX
from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.model_zoo.networks.backbones import BACKBONES, IMAGENET_MEAN, IMAGENET_STD, renamed
from pixkiln.tasks.registry.state_dicts import WeightsFile, read_state_dict
from pixkiln.tasks.runtime.home import file_sha256

Normalization = tuple[tuple[float, ...], tuple[float, ...]]
"""The mean and the standard deviation of each colour channel."""

_MINUS_ONE_TO_ONE: Normalization = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
_HUB_FILE = "model.safetensors"


def normalization(network: str, *, from_hub: bool) -> Normalization:
    if from_hub and network in BACKBONES:
        return BACKBONES[network].mean, BACKBONES[network].std
    timm_config = _timm_config(network) if network.startswith(TIMM_PREFIX) else None
    if timm_config:
        return tuple(timm_config.mean), tuple(timm_config.std)
    return _MINUS_ONE_TO_ONE if network == "simple_cnn" else (IMAGENET_MEAN, IMAGENET_STD)


def fetch_pretrained(network: str) -> WeightsFile:
    """Download the weights, and give them the network's own parameter names."""
    repository = _hub_repository(network)
    backbone = BACKBONES.get(network)
    revision, sha256 = (backbone.revision, backbone.sha256) if backbone else ("main", None)
    if repository:
        address = f"https://huggingface.co/{repository}/resolve/{revision}/{_HUB_FILE}"
    else:
        address = _own_address(network)
    try:
        if repository:
            path = _download_from_hub(repository, revision, sha256)
        else:  # Only torchvision's file names are sure to end in the start of their SHA-256.
            path = _download(address, check_hash=not network.startswith(TIMM_PREFIX))
    except Exception as error:  # Each download client raises its own types.
        if full_disk_error(error):
            raise
        cause = str(error).partition("\n")[0].rstrip(".")
        raise PixkilnError(
            f"Cannot fetch the weights of {network} ({cause}). Download {address} on another "
            f"machine, and give --model {network} --weights FILE."
        ) from None
    try:
        return with_own_names(network, read_state_dict(path))
    except InputError:
        if not repository:  # torch takes a download that was cut short for a whole one.
            path.unlink(missing_ok=True)
        raise


def is_pinned_file(network: str, path: Path) -> bool:
    """Whether the user has downloaded the very file that `fetch_pretrained` would."""
    sha256 = BACKBONES[network].sha256 if network in BACKBONES else None
    return sha256 is not None and _has_digest(path, sha256)


def with_own_names(network: str, published: WeightsFile) -> WeightsFile:
    renames = BACKBONES[network].renames if network in BACKBONES else ()
    if network.startswith("densenet"):  # It has dots in module names, which torch now forbids.
        renames = ((r"(norm|conv)\.([12])\.", r"\1\2."),)
    return WeightsFile(published.path, renamed(published.tensors, renames))


def _hub_repository(network: str) -> str | None:
    """None for a network whose weights come from another server."""
    if network in BUILT_IN_NETWORKS:
        raise InputError(f"{network} has no pretrained weights. Try model resnet18.")
    if network in BACKBONES:
        return BACKBONES[network].repository
    if not network.startswith(TIMM_PREFIX):
        return None
    config = _timm_config(network)
    if not config or not (config.hf_hub_id or config.url):
        raise InputError(f"timm has no pretrained weights for {network}.")
    return config.hf_hub_id or None


def _own_address(network: str) -> str:
    if network.startswith(TIMM_PREFIX):
        return str(_timm_config(network).url)
    from torchvision.models import get_model_weights

    return str(get_model_weights(network).DEFAULT.url)


def _timm_config(network: str) -> Any:
    import timm  # Optional, and imports torch.

    return timm.models.get_pretrained_cfg(network.removeprefix(TIMM_PREFIX))


def _download_from_hub(repository: str, revision: str, sha256: str | None) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache  # Reads the variable above.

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
    return sha256 is None or file_sha256(path) == sha256


def _download(url: str, *, check_hash: bool) -> Path:
    """Into torch's own cache, which torchvision and timm share."""
    from torch import hub

    path = Path(hub.get_dir()) / "checkpoints" / url.rpartition("/")[2]
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        digest = hub.HASH_REGEX.search(path.name) if check_hash else None
        hub.download_url_to_file(url, str(path), digest[1] if digest else None, progress=False)
    return path

"""The pretrained weights that the full tests use. Run this module to fetch them beforehand."""

from huggingface_hub import try_to_load_from_cache

from pixkiln.model_zoo.networks.backbones import BACKBONES
from pixkiln.tasks.planning import pretrained

NETWORKS = ("resnet18", "dinov2_small", "mobilenet_v3_pooled", "vit_b_16")
BY_HUB_NAME = "timm/resnet18.a1_in1k"


def cached(network):
    backbone = BACKBONES[network]
    found = try_to_load_from_cache(
        backbone.repository, "model.safetensors", revision=backbone.revision
    )
    return found if isinstance(found, str) else None


if __name__ == "__main__":
    # This also proves that the pinned commits can still be downloaded.
    for network in (*NETWORKS, BY_HUB_NAME):
        print(pretrained.fetch_pretrained(network).path)

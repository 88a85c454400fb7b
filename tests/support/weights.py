"""The pretrained weights that the full tests use. Run this module to fetch them beforehand."""

from huggingface_hub import hf_hub_download, try_to_load_from_cache

REPOSITORIES = {
    "resnet18": "timm/resnet18.a1_in1k",
    "dinov2_small": "timm/vit_small_patch14_dinov2.lvd142m",
    "vit_b_16": "google/vit-base-patch16-224",
}


def cached(network):
    found = try_to_load_from_cache(REPOSITORIES[network], "model.safetensors")
    return found if isinstance(found, str) else None


if __name__ == "__main__":
    for repository in REPOSITORIES.values():
        print(hf_hub_download(repository, "model.safetensors"))

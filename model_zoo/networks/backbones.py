"""The pretrained backbones, one row each. Importing this does not import torch.

To add one, add a row to `BACKBONES`. Any other network of torchvision or timm can be pretrained
too, but its weights are not pinned, and `auto` does not plan a probe for it.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..recipes import RECIPES

if TYPE_CHECKING:
    from torch import Tensor, nn

Renames = tuple[tuple[str, str], ...]
"""Regular expressions with their replacements, which are applied in order."""

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True, kw_only=True)
class Backbone:
    """A network, and the weights for it on the Hugging Face Hub.

    Its features are the input of its linear head: see `heads.SplitNetwork`.
    """

    name: str
    """The network, as `build_network` knows it: a name of torchvision, or `timm/NAME`.

    Stored models name it, so a name must never come to mean another architecture.
    """
    repository: str
    revision: str = "main"
    sha256: str | None = None
    """Of the repository's `model.safetensors` at that revision."""
    renames: Renames = ()
    """From the names of the tensors in that file to the network's own, where they differ."""
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    size: int = 224
    """The default image size for photos."""
    size_step: int | None = None
    """`tune` tries image sizes that are multiples of this. With None, it keeps the size."""
    cost: Callable[[int], float]
    """The multiply-adds for one image of a given size. Time limits are planned from it."""
    probe: bool = False
    """`auto` gives it the probe recipe, and a CPU scores it from cached features."""
    block_names: str | None = None
    """A regular expression for the modules that `frozen_blocks` and `layer_decay` count."""
    depth: int = 0
    """The number of those blocks."""
    cpu_bfloat16: bool = False
    """Whether docs/performance.md shows that it is as accurate in bfloat16 as in float32."""


def _transformer_cost(*, width: int, patch: int, depth: int) -> Callable[[int], float]:
    def cost(size: int) -> float:
        tokens = 1 + round(size / patch) ** 2
        return depth * tokens * width * (12 * width + 2 * tokens)

    return cost


def _convolution_cost(*, at_224: float) -> Callable[[int], float]:
    return lambda size: at_224 * (size / 224) ** 2


_CONVNEXT_RENAMES = (
    (r"^stem", "features.0"),
    *((rf"^stages\.{n}\.downsample", f"features.{2 * n}") for n in range(1, 4)),
    *((rf"^stages\.{n}\.blocks", f"features.{2 * n + 1}") for n in range(4)),
    (r"^head\.norm", "classifier.0"),
    (r"^head\.fc", "classifier.2"),
    (r"conv_dw", "block.0"),
    (r"norm", "block.2"),
    (r"mlp\.fc1", "block.3"),
    (r"mlp\.fc2", "block.5"),
    (r"gamma", "layer_scale"),
)
"""From timm's names to torchvision's."""


def _mobilenet_renames() -> Renames:
    """From timm's names to torchvision's, which numbers the layers that a block has."""
    renames = [
        (r"^conv_stem", "features.0.0"),
        (r"^bn1", "features.0.1"),
        (r"^blocks\.6\.0\.conv", "features.16.0"),
        (r"^blocks\.6\.0\.bn1", "features.16.1"),
        (r"^conv_head", "hidden.0"),
        (r"conv_reduce", "fc1"),
        (r"conv_expand", "fc2"),
    ]
    stages = (1, 2, 3, 4, 2, 3)
    places = [(stage, block) for stage, count in enumerate(stages) for block in range(count)]
    for number, (stage, block) in enumerate(places, start=1):
        layers = [("conv_pw", "bn1"), ("conv_dw", "bn2"), ("conv_pwl", "bn3")]
        if stage == 0:
            layers = [("conv_dw", "bn1"), ("conv_pw", "bn2")]
        if stage in (2, 4, 5):
            layers.insert(2, ("se", ""))
        old, new = rf"^blocks\.{stage}\.{block}\.", f"features.{number}.block."
        for index, (layer, norm) in enumerate(layers):
            renames.append((rf"{old}{layer}\.", f"{new}{index}.0." if norm else f"{new}{index}."))
            renames += [(rf"{old}{norm}\.", f"{new}{index}.1.")] if norm else []
    return tuple(renames)


BACKBONES = {
    backbone.name: backbone
    for backbone in (
        Backbone(
            name="dinov2_small",
            repository="timm/vit_small_patch14_dinov2.lvd142m",
            revision="4610ca143709d58a633b6397a74412c2c3842454",
            sha256="04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081",
            size_step=14,
            cost=_transformer_cost(width=384, patch=14, depth=12),
            probe=True,
            block_names=r"blocks\.\d+",
            depth=12,
            cpu_bfloat16=True,
        ),
        Backbone(
            name="dinov2_base",
            repository="facebook/dinov2-base",
            revision="f9e44c814b77203eaa57a6bdbbd535f21ede1415",
            sha256="d73036b56966966d07975d696bde331762f37297e2f095de8cea0040c3aa0841",
            size_step=14,
            cost=_transformer_cost(width=768, patch=14, depth=12),
            probe=True,
            block_names=r"blocks\.\d+",
            depth=12,
            cpu_bfloat16=True,
        ),
        # Stored models have torchvision's network under this name, so timm's weights are renamed.
        # It names no blocks: layer decay would reorder the optimizer state of stored checkpoints.
        Backbone(
            name="convnext_tiny",
            repository="timm/convnext_tiny.in12k_ft_in1k",
            revision="aa096f03029c7f0ec052013f64c819b34f8ad790",
            sha256="a1aefa409b513cf209b085424eb3efffe4e4a9f511491bc2c12ea35209e6bb95",
            renames=_CONVNEXT_RENAMES,
            size_step=32,
            cost=_convolution_cost(at_224=4.46e9),
            probe=True,
        ),
        Backbone(
            name="convnext_atto",
            repository="timm/convnext_atto.d2_in1k",
            revision="435c0a8d02d5b872e90c8cde36887465982cb399",
            sha256="0f70bc49f1896c8c15af857d2d1d418abfaf097a62b4e29a35e6e65b752f5953",
            renames=_CONVNEXT_RENAMES,
            size=128,
            size_step=32,
            cost=_convolution_cost(at_224=0.55e9),
        ),
        Backbone(
            name="mobilenet_v3_pooled",
            repository="timm/mobilenetv3_large_100.ra_in1k",
            revision="96f46a1c52932f27492dff66c72378eb99b443a7",
            sha256="f425af34cc1cead2b5d6211f789a1f30b94835dc32f9c0fcc5a916e4fd2dde85",
            renames=_mobilenet_renames(),
            size_step=32,
            cost=_convolution_cost(at_224=0.5e9),  # It has 0.22e9, which a CPU runs slowly.
            probe=True,
        ),
        Backbone(
            name="resnet18_local",
            repository="timm/resnet18.tv_in1k",
            revision="bbd144b3e5565108aad885f145491d11bc6ce807",
            sha256="694f673df6520a3158624e8a89af086f59923ee4cd7436fe5bc3bc71d295ad81",
            size=448,
            size_step=32,
            cost=_convolution_cost(at_224=1.42e9),
        ),
        Backbone(
            name="resnet18",
            repository="timm/resnet18.a1_in1k",
            revision="491b427b45c94c7fb0e78b5474cc919aff584bbf",
            sha256="80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
            cost=_convolution_cost(at_224=1.81e9),
        ),
        Backbone(
            name="resnet34",
            repository="timm/resnet34.a1_in1k",
            revision="0e8757122c4c09b15fb9300c0fd09b3fe89e28bf",
            sha256="829a220f9529d2b1ffdc8719d3273463001e0daf411eaf1916865d9db62c0ed2",
            cost=_convolution_cost(at_224=3.66e9),
        ),
        Backbone(
            name="resnet50",
            repository="timm/resnet50.a1_in1k",
            revision="767268603ca0cb0bfe326fa87277f19c419566ef",
            sha256="773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
            cost=_convolution_cost(at_224=4.09e9),
        ),
        Backbone(
            name="resnet101",
            repository="timm/resnet101.a1_in1k",
            cost=_convolution_cost(at_224=7.80e9),
        ),
        Backbone(
            name="resnet152",
            repository="timm/resnet152.a1_in1k",
            cost=_convolution_cost(at_224=11.51e9),
        ),
        Backbone(
            name="vit_b_16",
            repository="google/vit-base-patch16-224",
            revision="3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
            sha256="1cea07110a4a47edc51420b2dda6f3b8b58e7256e8f44b4ea6aa9696162ccb5d",
            renames=(
                (r"vit\.embeddings\.cls_token", "class_token"),
                (r"vit\.embeddings\.position_embeddings", "encoder.pos_embedding"),
                (r"vit\.embeddings\.patch_embeddings\.projection", "conv_proj"),
                (r"vit\.encoder\.layer\.(\d+)", r"encoder.layers.encoder_layer_\1"),
                (r"vit\.layernorm", "encoder.ln"),
                (r"layernorm_before", "ln_1"),
                (r"layernorm_after", "ln_2"),
                (r"attention\.attention\.(query|key|value)\.", "self_attention.in_proj_"),
                (r"attention\.output\.dense", "self_attention.out_proj"),
                (r"intermediate\.dense", "mlp.0"),
                (r"output\.dense", "mlp.3"),
            ),
            mean=(0.5, 0.5, 0.5),
            std=(0.5, 0.5, 0.5),
            cost=_transformer_cost(width=768, patch=16, depth=12),
        ),
    )
}

DEFAULT_BACKBONE = BACKBONES[RECIPES["probe"].network]
LARGE_BACKBONE = BACKBONES["dinov2_base"]
"""What `auto` takes when there is a GPU, or enough time."""


def is_probe_backbone(name: str) -> bool:
    return name in BACKBONES and BACKBONES[name].probe


def renamed(weights: Mapping[str, "Tensor"], renames: Renames) -> dict[str, "Tensor"]:
    """A query, a key and a value that get the same name are fused into one tensor."""
    import torch

    parts = defaultdict(list)
    for name in sorted(weights, key=lambda name: (".value." in name, ".key." in name)):
        new_name = name
        for pattern, replacement in renames:
            new_name = re.sub(pattern, replacement, new_name)
        parts[new_name].append(weights[name])
    return {name: torch.cat(each) if len(each) > 1 else each[0] for name, each in parts.items()}


def blocks(network: "nn.Module", name: str) -> list[str]:
    """The names of the network's blocks, from the input on. Empty unless its row names them."""
    pattern = BACKBONES[name].block_names if name in BACKBONES else None
    return [each for each, _ in network.named_modules() if pattern and re.fullmatch(pattern, each)]


def blocks_after(network: "nn.Module", name: str) -> dict[str, int]:
    """For each parameter, the number of blocks between it and the head."""
    remaining = blocks(network, name)
    counts = {}
    for parameter_name, _ in network.named_parameters():
        if remaining and parameter_name.startswith(f"{remaining[0]}."):
            remaining.pop(0)
        counts[parameter_name] = len(remaining)
    return counts

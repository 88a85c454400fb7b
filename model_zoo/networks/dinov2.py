"""DINOv2 (Oquab and others, arXiv 2304.07193), with a linear head on the tokens of three blocks.

It is written out here so that a node needs only torch. The parameters have the names of the
authors' checkpoints, which are timm's too.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from .backbones import renamed

WIDTHS = {"dinov2_small": 384, "dinov2_base": 768}
"""Stored models name these networks, so they must never change."""
PATCH_SIZE = 14
_DEPTH = 12
_POOLED_BLOCKS = (6, 9, 12)
"""The head sees these blocks, counted from 1. Middle blocks keep texture, which shows defects."""
_POOLINGS = 5
_ATTENTION_HEAD_WIDTH = 64
_NORM_EPSILON = 1e-6
_TRANSFORMERS_RENAMES = (
    (r"^embeddings\.cls_token", "cls_token"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^encoder\.layer\.", "blocks."),
    (r"attention\.attention\.(query|key|value)", "attn.qkv"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
    (r"^layernorm", "norm"),
)


class TokenLinear(nn.Linear):
    """A linear layer for N x tokens x width.

    On a CPU it runs as a 1 x 1 convolution. torch gives those to oneDNN, which is much faster on
    AMD's processors than the library that multiplies matrices.
    """

    def forward(self, tokens: Tensor) -> Tensor:
        if tokens.device.type != "cpu" or torch.compiler.is_compiling():
            return super().forward(tokens)
        as_image = tokens.unsqueeze(2).permute(0, 3, 1, 2)
        weight = self.weight[:, :, None, None]
        is_inference = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        if is_inference and tokens.dtype == torch.float32 and torch.backends.mkldnn.is_available():
            # On one thread, conv2d would not choose oneDNN for fewer than 16 images.
            output = torch.mkldnn_convolution(
                as_image, weight, self.bias, (0, 0), (1, 1), (1, 1), 1
            )
        else:
            output = functional.conv2d(as_image, weight, self.bias)
        return output.permute(0, 2, 3, 1).squeeze(2)


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = TokenLinear(width, 3 * width)
        self.proj = TokenLinear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        projected = self.qkv(tokens).unflatten(2, (3, -1, _ATTENTION_HEAD_WIDTH))
        query, key, value = projected.permute(2, 0, 3, 1, 4).unbind(0)
        attended = functional.scaled_dot_product_attention(query, key, value)
        output: Tensor = self.proj(attended.transpose(1, 2).flatten(2))
        return output


class Mlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = TokenLinear(width, 4 * width)
        self.fc2 = TokenLinear(4 * width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        output: Tensor = self.fc2(functional.gelu(self.fc1(tokens)))
        return output


class LayerScale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(width))

    def forward(self, tokens: Tensor, branch: Tensor) -> Tensor:
        """Add the scaled output of a residual branch to the tokens."""
        return torch.addcmul(tokens, branch, self.gamma)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, eps=_NORM_EPSILON)
        self.attn = Attention(width)
        self.ls1 = LayerScale(width)
        self.norm2 = nn.LayerNorm(width, eps=_NORM_EPSILON)
        self.mlp = Mlp(width)
        self.ls2 = LayerScale(width)

    def forward(self, tokens: Tensor) -> Tensor:
        attended = self.ls1(tokens, self.attn(self.norm1(tokens)))
        output: Tensor = self.ls2(attended, self.mlp(self.norm2(attended)))
        return output


class PatchEmbedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(3, width, PATCH_SIZE, stride=PATCH_SIZE)

    def forward(self, images: Tensor) -> Tensor:
        patches: Tensor = self.proj(images)
        return patches.flatten(2).transpose(1, 2)


class Dinov2(nn.Module):
    def __init__(self, name: str, num_classes: int, image_size: int) -> None:
        super().__init__()
        width = WIDTHS[name]
        patches_per_side = round(image_size / PATCH_SIZE)
        num_patches = patches_per_side**2
        self._input_size = patches_per_side * PATCH_SIZE
        self.class_token_width = width
        self.embedding_width = 2 * width
        """The features start with the embedding: the last block's class token and mean patch."""
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, 1 + num_patches, width))
        self.patch_embed = PatchEmbedding(width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(_DEPTH))
        self.norm = nn.LayerNorm(width, eps=_NORM_EPSILON)
        self.head = nn.Linear(len(_POOLED_BLOCKS) * _POOLINGS * width, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.logits_and_embedding(images)[0]

    def logits_and_embedding(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.classify(self.features(images))

    def classify(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The logits and the embedding."""
        # The head's weights include the features' standardization, so half precision is too coarse.
        with torch.autocast(features.device.type, enabled=False):
            logits = self.head(features.to(self.head.weight.dtype))
        return logits, features[:, : self.embedding_width]

    def tokens(self, images: Tensor) -> Tensor:
        """The first block's input: the class token, and then the patches."""
        if images.shape[-1] != self._input_size:  # The patches must cover the whole image.
            images = functional.interpolate(images, self._input_size, mode="bilinear")
        return self._tokens(images, self.pos_embed)

    def _tokens(self, images: Tensor, positions: Tensor) -> Tensor:
        patches = self.patch_embed(images)
        # The class token is added to a row of zeros, because OpenCV cannot repeat it for a batch.
        offsets = positions + functional.pad(self.cls_token, (0, 0, 0, patches.shape[1]))
        return functional.pad(patches, (0, 0, 1, 0)) + offsets

    def features(self, images: Tensor) -> Tensor:
        """The pooled tokens of each pooled block, last block first."""
        return self._features(self.tokens(images))

    def positions(self, image_size: int) -> Tensor:
        """The position embeddings for images of another size."""
        return _resampled(self.pos_embed.detach(), image_size // PATCH_SIZE)

    def small_features(self, images: Tensor, positions: Tensor) -> Tensor:
        """The features of the images at the size of these `positions`, which is at most half."""
        size = PATCH_SIZE * math.isqrt(positions.shape[1] - 1)
        # In two steps, because few runtimes of exported models can resize with antialiasing.
        small = functional.interpolate(functional.avg_pool2d(images, 2), size, mode="bilinear")
        return self._features(self._tokens(small, positions))

    def _features(self, tokens: Tensor) -> Tensor:
        features: list[Tensor] = []
        for number, block in enumerate(self.blocks, start=1):
            tokens = block(tokens)
            if number in _POOLED_BLOCKS:
                normed = self.norm(tokens)
                features = [normed[:, 0], *statistics(normed[:, 1:]), *features]
        return torch.cat(features, 1)


def statistics(patches: Tensor) -> list[Tensor]:
    """The mean, maximum, minimum and standard deviation of N x patches x width."""
    mean = patches.mean(1)
    variance = (patches - mean[:, None]).square().mean(1)
    deviation = (variance + _NORM_EPSILON).sqrt()  # The root of zero has no gradient.
    return [mean, patches.amax(1), patches.amin(1), deviation]


def adapt_weights(weights: Mapping[str, Tensor], network: Dinov2) -> Mapping[str, Tensor]:
    """Accept the names of Hugging Face's transformers too, and any image size."""
    if "embeddings.cls_token" in weights:
        weights = renamed(weights, _TRANSFORMERS_RENAMES)
    return _with_resampled_positions(weights, network)


def _with_resampled_positions(
    weights: Mapping[str, Tensor], network: Dinov2
) -> Mapping[str, Tensor]:
    stored = weights.get("pos_embed")
    if stored is None:
        return weights
    old_side = math.isqrt(stored.shape[1] - 1)
    new_side = math.isqrt(network.pos_embed.shape[1] - 1)
    if stored.shape[1] != 1 + old_side**2:  # Another network's. The caller says what does not fit.
        return weights
    return {**weights, "pos_embed": _resampled(stored, new_side)}


def _resampled(positions: Tensor, side: int) -> Tensor:
    old_side = math.isqrt(positions.shape[1] - 1)
    grid = positions[:, 1:].float().unflatten(1, (old_side, old_side)).permute(0, 3, 1, 2)
    resampled = functional.interpolate(grid, side, mode="bicubic", antialias=True)
    return torch.cat([positions[:, :1].float(), resampled.flatten(2).transpose(1, 2)], 1)

"""Folding batch norm into the convolution before it: the same answers, sooner."""

from itertools import pairwise

from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from .simple_cnn import SimpleCNN


def fold_batch_norm(network: nn.Module) -> None:
    """Only where a norm is known to take its neighbour's output. `network` is in eval mode."""
    for module in list(network.modules()):
        kind = type(module)
        in_order = kind.forward is nn.Sequential.forward
        if in_order or kind is SimpleCNN or kind.__module__ == "torchvision.models.resnet":
            for (before, convolution), (name, norm) in pairwise(list(module.named_children())):
                if type(convolution) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                    setattr(module, before, fuse_conv_bn_eval(convolution, norm))
                    setattr(module, name, nn.Identity())

"""Folding each batch norm into the convolution before it, which makes inference faster."""

from itertools import pairwise

from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from .simple_cnn import SimpleCNN


def fold_batch_norm(network: nn.Module) -> None:
    """Change `network`, which must be in eval mode, in place. Its predictions stay the same."""
    for module in list(network.modules()):
        if not _norms_follow_their_convolutions(module):
            continue
        children = list(module.named_children())
        for (conv_name, conv), (norm_name, norm) in pairwise(children):
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                setattr(module, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(module, norm_name, nn.Identity())


def _norms_follow_their_convolutions(module: nn.Module) -> bool:
    """Whether each batch norm is known to take the output of the child defined before it."""
    module_type = type(module)
    is_sequential = module_type.forward is nn.Sequential.forward
    is_resnet_part = module_type.__module__ == "torchvision.models.resnet"
    return is_sequential or is_resnet_part or module_type is SimpleCNN

"""The programs that supervise torchrun on a remote node. They do not import torch."""

"""The programs that supervise torchrun on a remote node. They import torch only where needed."""

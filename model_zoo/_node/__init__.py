"""The programs that supervise torchrun on a remote node. They need only the standard library."""

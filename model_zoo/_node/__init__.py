"""What watches over torchrun on a remote node. It needs only the standard library."""

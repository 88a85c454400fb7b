"""The training program that torchrun starts on each rank. It calls no server."""

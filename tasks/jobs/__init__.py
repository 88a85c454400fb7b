"""Jobs, and running them under torchrun on a target."""

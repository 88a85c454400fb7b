"""Slurm: the launcher, its shell commands, and the batch script and options that it submits."""
